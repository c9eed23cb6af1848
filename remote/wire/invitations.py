"""The steps of an invitation, and the code that lets two people see that nobody stands between their machines.

    inviter                  offer
    Knock       ------->
                <-------     Commit       to a number that it has drawn
    Challenge   ------->                  a number of its own
                <-------     Reveal       both show the code
                <-------     Accept
    Admit       ------->                  the token
                <-------     Joined

Either side may send `Quit` at any point. CURVE proves that each end holds its key, and the code covers both keys.

A short code can be matched by trying, so neither side may choose anything once it can tell the code. Whoever learns
it first can still give up and try again. That is why the offer is the one to commit: a false inviter, who may knock as
often as it likes, learns no code that the owner is not shown, and a false offer gets one try for each `invite`.
"""

import hashlib
from typing import Annotated

import msgspec

from remote.wire.records import Id, Key, Label

NAME_LENGTH = 64
LONGEST_WAIT_S = 3600.0
Name = Annotated[str, msgspec.Meta(min_length=1, max_length=NAME_LENGTH)]


class _Step(msgspec.Struct, tag=True, frozen=True):
    pass


class Knock(_Step, frozen=True):
    """Who asks, by their own account; which master the machine would join; and how long they wait for an answer."""

    user: Name
    hostname: Name
    master: Annotated[str, msgspec.Meta(pattern=r"\A[0-9.]{7,15}:[0-9]{1,5}\Z")]
    patience_s: Annotated[float, msgspec.Meta(gt=0, le=LONGEST_WAIT_S)]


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


def _digest(*parts: object) -> bytes:
    return hashlib.sha256(msgspec.msgpack.encode(parts)).digest()


def fingerprint(key: bytes) -> str:
    """An offer's id. At 80 bits, nobody can find another key to go with it."""
    return _digest("xparl offer", key)[:10].hex()


def commitment(nonce: bytes) -> bytes:
    return _digest("xparl commitment", nonce)


def code(offer_key: bytes, inviter_key: bytes, knock: Knock, challenge: Challenge, reveal: Reveal) -> str:
    shown = knock.user, knock.hostname, knock.master
    number = int.from_bytes(_digest("xparl code", offer_key, inviter_key, shown, challenge.nonce, reveal.nonce), "big")
    return f"{number // 1000 % 1000:03}-{number % 1000:03}"
