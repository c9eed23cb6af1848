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

A short code can be matched by trial, so neither side may choose anything once it can compute the code. The side that
learns the code first can still give up and try again, which is why the offer commits. A false inviter may knock as
often as it likes, but learns no code that the machine's owner is not shown. A false offer gets one try per `invite`.
"""

import hashlib

import msgspec

from remote.protocol.messages import Challenge, Knock, Reveal


def _digest(*parts: object) -> bytes:
    return hashlib.sha256(msgspec.msgpack.encode(parts)).digest()


def fingerprint(key: bytes) -> str:
    """Return the id of the offer with this key. At 80 bits, nobody can find another key with the same id."""
    return _digest("xparl offer", key)[:10].hex()


def commitment(nonce: bytes) -> bytes:
    return _digest("xparl commitment", nonce)


def code(offer_key: bytes, inviter_key: bytes, knock: Knock, challenge: Challenge, reveal: Reveal) -> str:
    shown = knock.user, knock.hostname, knock.master
    number = int.from_bytes(_digest("xparl code", offer_key, inviter_key, shown, challenge.nonce, reveal.nonce), "big")
    return f"{number // 1000 % 1000:03}-{number % 1000:03}"
