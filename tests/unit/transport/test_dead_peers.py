"""Which TCP connections count as dead. tests/integration/transport/test_partitions.py has really dead ones."""

import contextlib
import socket

import pytest
import zmq

from remote.transport import sockets
from remote.transport.dead_peers import DeadPeerWatch, Traffic, keepalive
from remote.transport.event_loop import EventLoop
from tests.support.waiting import until

SILENCE_S = 0.1


@pytest.fixture
def loop():
    with contextlib.closing(EventLoop()) as loop:
        yield loop


def test_a_peer_that_does_not_read_for_a_while_loses_nothing(loop):
    size, context = 16 << 20, sockets.new_context()
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        context,
        sockets.new_socket(context, zmq.STREAM, SILENCE_S) as ours,
    ):
        ours.connect("tcp://{}:{}".format(*listener.getsockname()))
        with listener.accept()[0] as theirs, theirs.makefile("rb") as stream:
            peer, _ = ours.recv_multipart()
            theirs.sendall(b"!")
            DeadPeerWatch(loop, ours.recv_multipart(copy=False)[1].get(zmq.SRCFD), SILENCE_S)
            ours.send_multipart([peer, bytes(size)])
            loop.later(10 * SILENCE_S, loop.stop)
            loop.run()
            assert len(stream.read(size)) == size


def test_a_watch_ends_with_its_connection_though_the_descriptor_is_used_again(loop):
    with socket.socket() as first:
        DeadPeerWatch(loop, fd := first.fileno(), SILENCE_S)
        loop.step(0)
        assert loop._timers
    with socket.socket() as second:
        assert second.fileno() == fd
        until(lambda: loop.step(0) or not loop._timers, "the watch to end")


@pytest.mark.parametrize(
    ("traffic", "awaits"),
    [
        (Traffic(1, 0, 3, 200, 9000), True),
        (Traffic(1, 2, 0, 9000, 9000), True),
        (Traffic(1, 1, 0, 90_000, 60_000), False),
        (Traffic(1, 0, 3, 20_001, 20_000), False),
        (Traffic(2, 0, 1, 90_000, 90_000), False),
    ],
    ids=[
        "unanswered data",
        "unanswered probes",
        "one lost probe",
        "data that was answered, but not taken",
        "connecting",
    ],
)
def test_what_counts_as_unanswered(traffic, awaits):
    assert traffic.awaits_answer == awaits


@pytest.mark.parametrize("silence_s", [2, 4, 9, 60, 3600])
def test_keepalive_gives_up_soon_after_the_limit(silence_s):
    probe_s, count = keepalive(silence_s)
    assert silence_s <= probe_s * (1 + count) < silence_s + probe_s
