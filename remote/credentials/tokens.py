"""Tokens, and the keys that derive from their secrets."""

from __future__ import annotations

import base64
import hashlib
import hmac
import os
import re
from typing import cast, get_args

import msgspec

from remote.exceptions import ClusterError
from remote.protocol.records import Role

_FORMAT = "xparl1"
_PASTED = re.compile(r"\W*(xparl\w*)-(\w+)-([^-]*?)\W*")
"""A token, with any quotes or punctuation that editors, chat and mail have put around it."""


def new_secret() -> bytes:
    return os.urandom(32)


def new_id() -> str:
    return os.urandom(6).hex()


def derive(secret: bytes, purpose: str) -> bytes:
    """Derive another secret, from which the first cannot be found."""
    return hmac.digest(secret, purpose.encode(), "sha256")


def public_key(secret: bytes) -> bytes:
    import zmq  # late, so that it can load while an embedded cluster starts
    from zmq.utils import z85

    return bytes(z85.decode(zmq.curve_public(z85.encode(secret))))


def password(secret: bytes) -> bytes:
    """Return what a peer sends for the secret on an unencrypted connection. The master does not accept it."""
    return derive(secret, "password").hex().encode()


def password_key(presented: bytes) -> bytes:
    return hashlib.sha256(presented).digest()


def keys_of(secret: bytes) -> tuple[bytes, bytes]:
    """Return the two keys by which a listener admits the secret's holder: with encryption, and without."""
    return public_key(secret), password_key(password(secret))


class Token(msgspec.Struct, frozen=True):
    """The master's public key and one secret. `role` only words messages: the master keeps the real role."""

    role: Role
    master_key: bytes
    secret: bytes

    def __repr__(self) -> str:
        return f"<{self.role} token>"

    def reveal(self) -> str:
        body = self.master_key + self.secret
        return f"{_FORMAT}-{self.role}-{base64.b32encode(body + _checksum(body)).decode().rstrip('=').lower()}"

    @classmethod
    def parse(cls, text: str, source: str) -> Token:
        """Read a token. Errors name `source`, the place that the text came from, and never repeat the text."""
        match = _PASTED.fullmatch("".join(text.split()))
        if not match or match[2] not in get_args(Role):
            raise ClusterError(f"wrong token: {source} is not an xparl token. `xparl token` prints one")
        version, role, body = match.groups()
        if version != _FORMAT:
            raise ClusterError(f"wrong token: {source} is from a newer release of xparl")
        try:
            raw = base64.b32decode(body + "=" * (-len(body) % 8), casefold=True)
        except ValueError:
            raw = b""
        if len(raw) != 70 or raw[64:] != _checksum(raw[:64]):
            raise ClusterError(f"wrong token: {source} is cut short or mistyped")
        return cls(cast(Role, role), raw[:32], raw[32:64])


def _checksum(body: bytes) -> bytes:
    return hashlib.sha256(body).digest()[:6]
