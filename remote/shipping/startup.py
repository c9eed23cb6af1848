"""The body of a CREATE record, which holds all that is needed to build an actor, in the order of its use."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import msgspec

from remote.calls.pickling import values
from remote.shipping.environment.context import Context
from remote.shipping.state.updates import Pickle, Update

SETTINGS, LOGGING, ENVIRONMENTS, SETUP, CONSTRUCTOR = "settings", "logging", "environments", "setup", "recipe"


class Stage(msgspec.Struct):
    """One step of an actor's start: a value, and the update of the program's state that must be applied first."""

    name: str
    update: Update
    value: Pickle


class Startup(msgspec.Struct, array_like=True):
    context: bytes
    """The pickled fields of a `Context`, which are plain values."""
    stages: list[Stage]
    buffers: list[bytes] = []
    """Used only if the master stores the body. Otherwise the buffers travel as the record's own."""


_decode = msgspec.msgpack.Decoder(Startup).decode


def pack(context: Context, stages: list[Stage], buffers: list[memoryview], stored: bool) -> values.Payload:
    startup = Startup(values.dump_whole(vars(context)), stages, buffers if stored else [])  # type: ignore[arg-type]
    return msgspec.msgpack.encode(startup), () if stored else buffers


def is_bare_constructor(body: bytes) -> bool:
    """Whether the body is in the master's format 1: just the pickled class and its arguments, with no context."""
    return bytes(body[:1]) == b"\x80"


def unpack(body: bytes, buffers: Sequence[Any]) -> tuple[Context, list[Stage], Sequence[Any]]:
    startup = _decode(body)
    return Context(**values.load(startup.context)), startup.stages, buffers or list(map(bytearray, startup.buffers))
