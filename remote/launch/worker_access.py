"""Gives workers that are launched on other machines what they need to join: the master's address, and a token."""

import contextlib

from remote.access.find_master import Access
from remote.credentials.tokens import Token
from remote.exceptions import ClusterError
from remote.protocol import messages as m
from remote.system.host import Address
from remote.transport.session import Session


def is_loopback_name(address: Address) -> bool:
    """Judge by the spelling alone: a machine's own name often resolves to loopback there, yet works elsewhere."""
    return address.host == "localhost" or address.host.startswith("127.")


class WorkerAccess:
    """Only the cluster's owner can make tokens, so the workers of any other member get that member's own token."""

    def __init__(self, access: Access, welcome: m.Welcome, master: Session) -> None:
        self._access, self._master = access, master
        self._is_owner = welcome.role == "owner"

    def address(self) -> Address:
        """Return the address that this process uses or, if that is loopback, the one that the master publishes."""
        if not is_loopback_name(self._access.address):
            return self._access.address
        return Address.parse(self._master.ask(m.GetStatus(0, 0, 0, workers=False), m.Status).cluster.address)

    def new_token(self, name: str) -> str:
        """Return a worker token that lasts until the cluster is stopped. It replaces an earlier one of that name."""
        if not self._is_owner:
            return self._access.token.reveal()
        holders = self._master.ask(m.ListTokens(), m.Tokens).holders
        if any((holder.user, holder.role) == (name, "worker") for holder in holders):
            self.revoke_token(name)
        secret = self._master.ask(m.AddToken(name, "worker", until_stop=True), m.NewToken).secret
        return Token("worker", self._access.token.master_key, secret).reveal()

    def revoke_token(self, name: str) -> None:
        """Errors are ignored, since this cleans up after another error, which must not be hidden."""
        if self._is_owner:
            with contextlib.suppress(ClusterError):
                self._master.ask(m.RevokeToken(name), m.Done)
