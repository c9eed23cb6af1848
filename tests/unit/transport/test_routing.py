"""In which order a direct connection and the relay are tried."""

import time

import pytest

from remote.credentials.tokens import Token
from remote.protocol import messages as m
from remote.protocol.records import Settings, WorkerSpec
from remote.system import host
from remote.system.host import Address
from remote.transport.routing import DIRECT, RELAY
from remote.transport.session import routing_for

FAR = WorkerSpec("far", "far", 1, 1, 1, machine="far")
NEAR = WorkerSpec("near", "near", 1, 1, 1, machine=host.machine_id())


def routing_from_here(address, machine="head", warn=print):
    welcome = m.Welcome("ann", "user", Settings(), machine, "", 0.0)
    return routing_for(Address(address, 6006), Token("user", bytes(32), bytes(32)), warn, welcome)


@pytest.mark.parametrize(
    ("address", "machine", "worker", "order"),
    [
        ("10.77.0.1", "head", FAR, (DIRECT, RELAY)),
        ("127.0.0.1", "head", FAR, (RELAY, DIRECT)),
        ("127.0.0.1", "head", NEAR, (DIRECT,)),
        ("127.0.0.1", host.machine_id(), FAR, (DIRECT,)),
    ],
    ids=["a network", "a tunnel", "a worker on the laptop", "the master's machine"],
)
def test_the_order_follows_from_where_the_master_and_the_worker_are(address, machine, worker, order):
    assert routing_from_here(address, machine).order(worker) == order


def test_a_direct_connection_gets_another_chance_after_a_while_but_not_from_behind_a_tunnel(monkeypatch):
    warnings = []
    network, tunnel = routing_from_here("10.77.0.1", warn=warnings.append), routing_from_here("127.0.0.1")
    for routing in (network, network, tunnel):
        routing.note_relayed(FAR, tried_direct=routing is network)
    assert (network.order(FAR), tunnel.order(FAR), len(warnings)) == ((RELAY, DIRECT), (RELAY,), 1)
    later = time.monotonic() + 3600
    monkeypatch.setattr(time, "monotonic", lambda: later)
    assert (network.order(FAR), tunnel.order(FAR)) == ((DIRECT, RELAY), (RELAY,))


def test_behind_a_tunnel_the_warning_says_that_there_is_no_direct_connection():
    warnings = []
    routing_from_here("127.0.0.1", warn=warnings.append).note_relayed(FAR, tried_direct=False)
    assert warnings[0].startswith("there is no direct connection to the workers, so traffic is relayed by the master")
