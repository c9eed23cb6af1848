"""The body of a CREATE record: all that an actor needs in order to be built, in the order in which it needs it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import msgspec

from remote.calls.pickling import values
from remote.calls.pickling.values import Payload
from remote.shipping.environment.context import Context
from remote.shipping.state.updates import Pickle, Update

SETTINGS, LOGGING, ENVIRONMENTS, SETUP, CONSTRUCTOR = "settings", "logging", "environments", "setup", "recipe"


class Stage(msgspec.Struct):
    """A value, after the update that it needs."""

    name: str
    update: Update
    value: Pickle


class Startup(msgspec.Struct, array_like=True):
    context: bytes
    """A pickle of the fields, which are plain values."""
    stages: list[Stage]
    buffers: list[bytes] = []
    """In a stored one. Otherwise they travel as the record's own."""


_decode = msgspec.msgpack.Decoder(Startup).decode


def pack(context: Context, stages: list[Stage], buffers: list[memoryview], stored: bool) -> Payload:
    startup = Startup(values.dump_whole(vars(context)), stages, buffers if stored else [])  # type: ignore[arg-type]
    return msgspec.msgpack.encode(startup), () if stored else buffers


def is_bare_constructor(body: bytes) -> bool:
    """Format 1 of the master's blobs has a pickle of the class's own pickle and its arguments, with no context."""
    return bytes(body[:1]) == b"\x80"


def unpack(body: bytes, buffers: Sequence[Any]) -> tuple[Context, list[Stage], Sequence[Any]]:
    startup = _decode(body)
    return Context(**values.load(startup.context)), startup.stages, buffers or list(map(bytearray, startup.buffers))
