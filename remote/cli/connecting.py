"""How commands find the master and connect to it."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from remote.access import find_master
from remote.access.master_client import MasterClient
from remote.cli.output import note
from remote.exceptions import ClusterError
from remote.protocol import messages as m
from remote.system.host import Address
from remote.transport.session import Session

NO_CLUSTER = "No active cluster is found."
MASTER_TIMEOUT_S = 600.0
"""How long the batch commands wait for a master that has gone away."""


class ClusterSession(NamedTuple):
    access: find_master.Access
    welcome: m.Welcome
    master: Session


def find_address(address: Address | None) -> Address:
    if found := address or find_master.default_address():
        return found
    raise ClusterError(f"{NO_CLUSTER} Run `xparl start`, or name one with --address or `xparl login`")


@contextlib.contextmanager
def cluster_at(address: Address | None) -> Iterator[ClusterSession]:
    access, welcome = find_master.sign_in(find_address(address))
    with Session.with_master(access.address, access.token) as master:
        yield ClusterSession(access, welcome, master)


def master_at(address: Address | None, timeout_s: float = 0.0) -> MasterClient:
    return MasterClient(find_address(address), timeout_s, note)
