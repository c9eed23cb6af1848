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

import msgspec

from remote.protocol.messages import Challenge, Knock, Reveal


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
