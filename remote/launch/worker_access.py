"""What workers that are started elsewhere need of their cluster: an address, and a token."""

from __future__ import annotations

import contextlib

from remote.access.find_master import Access
from remote.credentials.tokens import Token
from remote.exceptions import ClusterError
from remote.protocol import messages as m
from remote.system.host import Address
from remote.transport.session import Session


def is_private(address: Address) -> bool:
    """By its spelling: a machine's own name often leads to loopback there, and is good everywhere else."""
    return address.host == "localhost" or address.host.startswith("127.")


class WorkerAccess:
    """Only the owner can make tokens. Any other member's workers get that member's own."""

    def __init__(self, access: Access, welcome: m.Welcome, master: Session) -> None:
        self._access, self._master = access, master
        self._is_owner = welcome.role == "owner"

    def address(self) -> Address:
        """The one that we know the master by, unless it means nothing on another machine."""
        if not is_private(self._access.address):
            return self._access.address
        return Address.parse(self._master.ask(m.GetStatus(0, 0, 0), m.Status).cluster.address)

    def grant(self, name: str) -> str:
        """A worker's token, until the cluster is stopped. It replaces an earlier one of that name."""
        if not self._is_owner:
            return self._access.token.reveal()
        holders = self._master.ask(m.ListTokens(), m.Tokens).holders
        if any((holder.user, holder.role) == (name, "worker") for holder in holders):
            self.withdraw(name)
        secret = self._master.ask(m.AddToken(name, "worker", until_stop=True), m.NewToken).secret
        return Token("worker", self._access.token.master_key, secret).reveal()

    def withdraw(self, name: str) -> None:
        """For cleaning up after a failure, which another one must not hide."""
        if self._is_owner:
            with contextlib.suppress(ClusterError):
                self._master.ask(m.RevokeToken(name), m.Done)
