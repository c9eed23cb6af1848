"""Control messages as bytes.

A frame is one byte of protocol version, then MessagePack of `(ref, message)`. A question has a `ref` above zero, and
its answer repeats it. The version byte stands outside the encoding so that any two releases can tell that they differ.
"""

from typing import Any, Union

import msgspec

from remote._version import VERSION
from remote.exceptions import ClusterError
from remote.protocol.messages.common import Message
from remote.resources import Amount

PROTOCOL = 2
VERSION_FRAME = bytes([PROTOCOL]) + VERSION.encode()
"""The answer to a frame of another protocol."""
_PREFIX = bytes([PROTOCOL])


_Any: Any = Union[tuple(Message.__subclasses__())]  # noqa: UP007 - built at run time
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(tuple[Amount, _Any]).decode


class BadMessage(Exception):
    """A peer sent bytes that are no message."""


class VersionMismatch(ClusterError):
    """A peer speaks another protocol."""


def encode(message: Message, ref: int = 0) -> bytes:
    return _PREFIX + _encode((ref, message))


def decode(frame: bytes) -> tuple[int, Message]:
    if not frame:
        raise BadMessage("an empty frame")
    if frame[0] != PROTOCOL:
        release = frame[1:33].decode(errors="replace")
        raise VersionMismatch(
            f"version mismatch: the other side runs xparl {release} (protocol {frame[0]}), and this side runs "
            f"xparl {VERSION} (protocol {PROTOCOL}). Install the same release on both"
        )
    try:
        decoded: tuple[int, Message] = _decode(memoryview(frame)[1:])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise BadMessage(str(error)) from None
    return decoded
