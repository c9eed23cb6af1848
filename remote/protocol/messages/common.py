"""The base of all messages, and those that any two peers may exchange."""

import msgspec

from remote.protocol.error_codes import ErrorCode
from remote.protocol.records import Role, Settings


class Message(msgspec.Struct, tag=True, omit_defaults=True):
    """The base of all control messages. The class's name is the tag that the decoder goes by."""


class Done(Message):
    """The answer to a request that has no other result."""


class Refused(Message):
    """The request was not carried out."""

    code: ErrorCode
    text: str

    @property
    def fatal(self) -> bool:
        """Whether every later request with this token will be refused too."""
        return self.code == "revoked"


REVOKED = Refused("revoked", "wrong token: it has been revoked")


class Hello(Message):
    """Ask who is there, without joining as a client."""


class Welcome(Message):
    user: str
    role: Role
    settings: Settings
    machine: str
    version: str
    time: float


class Closing(Message):
    """The cluster is being stopped for good."""
