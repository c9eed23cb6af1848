"""Finding the master's address, and a token that it accepts."""

from __future__ import annotations

import os
import socket
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from remote.credentials.tokens import Token
from remote.exceptions import ClusterError
from remote.home.daemon_records import running_daemons
from remote.home.locations import root
from remote.home.stored_tokens import tokens_for_port
from remote.system.host import Address

if TYPE_CHECKING:
    from remote.protocol.messages import Welcome


JOB_TOKEN = "XPARL_JOB_TOKEN"
JOB_CALL_SECRET = "XPARL_JOB_CALL_SECRET"


def default_address() -> Address | None:
    """Return the address to use when the user gives none: from the variable, a local daemon, or the last login."""
    if text := os.environ.get("XPARL_ADDRESS"):
        return _address_in("XPARL_ADDRESS", text)
    running = sorted({daemon.address for daemon in running_daemons()})
    if len(running) > 1 and len({Address.parse(name).resolved() for name in running}) > 1:
        raise ClusterError(f"several clusters run here: {', '.join(running)}. Name one, or set XPARL_ADDRESS")
    if running:
        return Address.parse(running[0])
    login = root() / "login"
    return _address_in(login, login.read_text(encoding="utf-8-sig", errors="replace")) if login.exists() else None


def _address_in(source: str | Path, text: str) -> Address:
    try:
        return Address.parse(text)
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None


class Access(NamedTuple):
    """A cluster's address and credentials. The master checks `token`; workers and actors check `call_secret`."""

    address: Address
    token: Token
    call_secret: bytes


def job_access() -> Access | None:
    """Return the job's own credentials if this process runs inside a job."""
    if JOB_TOKEN not in os.environ:
        return None
    token = Token.parse(os.environ[JOB_TOKEN], JOB_TOKEN)
    return Access(Address.parse(os.environ["XPARL_ADDRESS"]), token, bytes.fromhex(os.environ[JOB_CALL_SECRET]))


def _candidates(address: Address, given: str | None) -> list[Access]:
    if given is not None:
        tokens = [Token.parse(given, "the given token")]
    elif "XPARL_TOKEN" in os.environ:
        text = os.environ["XPARL_TOKEN"]
        if not text.strip():  # a failed `$(xparl token add NAME)` must not act with the owner's stored token
            raise ClusterError("wrong token: XPARL_TOKEN is set, but empty. Unset it to use a stored token")
        tokens = [Token.parse(text, "XPARL_TOKEN")]
    elif access := job_access():
        return [access._replace(address=address)]
    else:
        tokens = tokens_for_port(address)
    return [Access(address, token, token.secret) for token in tokens]


def sign_in(address: Address, token: str | None = None, timeout_s: float = 10.0) -> tuple[Access, Welcome]:
    """Find the token that the master accepts: the given one, `XPARL_TOKEN`, or a stored one."""
    # These are imported late, so that they can load while an embedded cluster starts.
    from remote.protocol.messages import Hello, Welcome
    from remote.transport.connection import TransportError
    from remote.transport.session import Session

    first_error: TransportError | None = None
    for access in _candidates(address, token):
        try:
            with Session.with_master(address, access.token, timeout_s) as session:
                return access, session.ask(Hello(), Welcome)
        except TransportError as error:
            if error.kind not in ("denied", "handshake"):
                raise
            first_error = first_error or error
    if first_error is None:
        raise _no_token(address)
    if token is None and os.environ.get("XPARL_TOKEN"):
        raise TransportError(f"{first_error}. It came from XPARL_TOKEN", first_error.kind)
    if token is None and not job_access():
        raise TransportError(f"{first_error}. To store another, run `xparl login {address}`", first_error.kind)
    raise first_error


def _no_token(address: Address) -> ClusterError:
    from remote.transport.connection import TransportError

    try:
        socket.create_connection(address.resolved(), timeout=4).close()
    except OSError as error:
        return TransportError(f"the master at {address} is unreachable: {error.strerror or error}", "unreachable")
    return ClusterError(
        f"no token for the cluster at {address}. Get one from its owner (`xparl token` or `xparl token add NAME`), "
        f"then run `xparl login {address}` or set XPARL_TOKEN"
    )
