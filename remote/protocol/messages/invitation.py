"""Between `xparl invite` and `xparl offer`. `credentials.invitations` explains the order of the steps."""

from typing import Annotated

import msgspec

from remote.protocol.messages.common import Message
from remote.protocol.records import Id, Key, Label

NAME_LENGTH = 64
LONGEST_WAIT_S = 3600.0
Name = Annotated[str, msgspec.Meta(min_length=1, max_length=NAME_LENGTH)]


class _Step(msgspec.Struct, tag=True, frozen=True):
    pass


class Knock(_Step, frozen=True):
    """Who the inviter claims to be, which master the machine would join, and how long the inviter waits."""

    user: Name
    hostname: Name
    master: Annotated[str, msgspec.Meta(pattern=r"\A[0-9.]{7,15}:[0-9]{1,5}\Z")]
    timeout_s: Annotated[float, msgspec.Meta(gt=0, le=LONGEST_WAIT_S)]


class Commit(_Step, frozen=True):
    digest: Key


class Challenge(_Step, frozen=True):
    nonce: Key


class Reveal(_Step, frozen=True):
    nonce: Key


class Accept(_Step, frozen=True):
    pass


class Admit(_Step, frozen=True):
    token: Label

    def __repr__(self) -> str:
        return "Admit(...)"


class Joined(_Step, frozen=True):
    worker: Id


class Quit(_Step, frozen=True):
    why: Label


Step = Knock | Commit | Challenge | Reveal | Accept | Admit | Joined | Quit


class Invitation(Message):
    step: Step
