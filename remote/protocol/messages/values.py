"""Shared values: between a worker and the clients and jobs that store or read them, and between it and the master."""

from typing import Annotated

import msgspec

from remote.protocol import limits
from remote.protocol.messages.common import Message
from remote.protocol.records import Id, Label
from remote.resources import Amount

VALUES_PER_MESSAGE = 10_000
ValueIds = Annotated[list[Id], msgspec.Meta(max_length=VALUES_PER_MESSAGE)]
ValueSize = Annotated[int, msgspec.Meta(ge=1, le=2 * limits.VALUE_BYTES)]


class ClaimValues(Message):
    """The owner knows of these copies, so they stay until it frees them or ends. Answered by `MissingValues`."""

    client: Id
    ids: ValueIds


class MissingValues(Message):
    ids: list[Id]


class FreeValues(Message):
    """Answered by `Done`."""

    ids: ValueIds


class MoveValues(Message):
    """The worker drains or leaves, so the owner should put its values elsewhere, and then free them here."""


class FindValue(Message):
    """Answered by `ValueFile`."""

    id: Id


class ValueFile(Message):
    """The fields of a `same_file.File`, by which a process on the worker's machine may be able to open the value."""

    file: tuple[str, int, int, str, int, int]


class ReadValue(Message):
    """Answered by `FileChunk`."""

    id: Id
    offset: Amount


class StreamValue(Message):
    """Send these bytes over a sealed connection, as they arrive if a job is still fetching the value.

    Answered by `ValueStream`.
    """

    id: Id
    start: Amount
    stop: Amount


class ValueStream(Message):
    secrets: bytes


class AdoptValue(Message):
    """Store the shared memory that the sender offers. Answered by `Done`, once the worker is within its budget."""

    id: Id
    client: Id
    offer: Label


class WriteValue(Message):
    """One chunk of a value that is to be stored. The chunks come in order, and each is answered by `Done`."""

    id: Id
    client: Id
    size: ValueSize
    offset: Amount
    data: bytes


class UnknownClients(Message):
    """The master's answer to a heartbeat that lists values of clients which have ended."""

    clients: list[Id]
