"""The tokens that this user has stored, one for each cluster, and the last login."""

from __future__ import annotations

from pathlib import Path
from urllib.parse import quote

from remote.credentials.tokens import Token
from remote.exceptions import ClusterError
from remote.home.locations import root, write_private
from remote.system import host
from remote.system.host import Address


def _token_path(address: Address) -> Path:
    name = host.hostname() if host.is_local(address.resolved().host) else address.host
    return root() / "tokens" / f"{quote(name, safe='')}_{address.port}"


def store_token(address: Address, token: Token) -> None:
    write_private(_token_path(address), f"{token.reveal()}\n".encode())


def stored_token(address: Address) -> Token:
    return _read_token(_token_path(address))


def _read_token(path: Path) -> Token:
    return Token.parse(path.read_text(encoding="utf-8", errors="replace"), str(path))


def store_login(address: Address, token: Token) -> None:
    try:
        old = stored_token(address)
    except (FileNotFoundError, ClusterError):
        old = token
    if old.role == "owner" and old.master_key == token.master_key and old.secret != token.secret:
        raise ClusterError(
            f"you own the cluster at {address}, and this login would replace the owner's token. "
            "To act as somebody else, set XPARL_TOKEN or another XPARL_HOME"
        )
    store_token(address, token)
    write_private(root() / "login", f"{address}\n".encode())


def tokens_for_port(address: Address) -> list[Token]:
    """Return every token for the address's port, since a master has many names. An exact match comes first.

    Trying a wrong token reveals nothing. The handshake ends before the token's own key is shown, unless the peer holds
    the master key that the token names.
    """
    exact, tokens = _token_path(address), []
    for path in sorted(exact.parent.glob(f"*_{address.port}"), key=lambda path: (path != exact, path)):
        try:
            tokens.append(_read_token(path))
        except ClusterError:
            if path == exact:  # A damaged token of another cluster is no reason to fail.
                raise
    return tokens
