"""The master's end of the relay, with real sockets behind it, and the test in the place of its client."""

import contextlib
import random
import socket

import pytest
from msgspec.structs import replace

from remote.master.services.relay import Relay
from remote.protocol import messages as m
from remote.protocol.records import Command, JobSpec, Place, Report
from remote.transport import relay
from remote.transport.event_loop import EventLoop
from remote.transport.relay import ACK, CLOSE, DATA, OPEN, PIECE_BYTES, RelayDestination
from tests.support.decisions import Rig, needs, worker_spec
from tests.support.waiting import until

GREETING = b"\xff"
ACTOR = RelayDestination("w", "actor", 1)


class Scene:
    """A worker, and ann's actor and command, all of which say that they listen where `server` does."""

    def __init__(self, stack):
        self._stack, self.rig, self._loop = stack, Rig(), stack.enter_context(contextlib.closing(EventLoop()))
        self.server = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.server.settimeout(30)
        port = self.server.getsockname()[1]
        worker = self.rig.owner.again().register(replace(worker_spec("w"), port=port))
        self.ann = self.rig.member("ann").attach()
        self.ann.submit("actor")
        spec = JobSpec("command", "command", needs(cpu=1), command=Command())
        self.ann.ask(m.SubmitCommands(spec, [m.Task("command", (b"true",))]))
        for job in ("actor", "command"):
            worker.ask(m.Reported(Report(job, 1, Place(1, port))))
        self.relay = stack.enter_context(contextlib.closing(Relay(self._loop, self, self.rig.cluster)))
        self.frames, self.messages = [], []

    def transmit(self, _, frame):
        self.frames.append(relay.unpack(bytes(frame)))

    def send(self, _, message):
        self.messages.append(message)

    def tell(self, kind, pipe, number=0, data=b"", sender=None):
        self.relay.on_frame((sender or self.ann).peer, memoryview(relay.pack(kind, pipe, number, data)))

    def open(self, pipe, destination=ACTOR, sender=None, greeting=GREETING):
        """Gives the far end."""
        self.tell(OPEN, pipe, destination.attempt, destination.encode(), sender)
        far = self._stack.enter_context(self.server.accept()[0])
        far.settimeout(30)
        far.sendall(greeting)
        return far

    def got(self, kind, pipe):
        self._loop.step(0)
        return [frame for frame in self.frames if (frame.kind, frame.pipe) == (kind, pipe)]

    def data(self, pipe):
        return b"".join(frame.data for frame in self.got(DATA, pipe))

    def why_closed(self, pipe):
        return until(lambda: self.got(CLOSE, pipe), "the pipe's end")[0].text

    def round_trip(self, pipe):
        """Through a new pipe. Whatever the relay had to do before, it has done by then."""
        far = self.open(pipe)
        self.tell(DATA, pipe, data=b"up")
        assert far.recv(10) == b"up"
        until(lambda: self.data(pipe) == GREETING, "the greeting")


@pytest.fixture
def scene():
    with contextlib.ExitStack() as stack:
        yield Scene(stack)


def flood(far):
    far.setblocking(False)
    with contextlib.suppress(BlockingIOError):
        while True:
            far.send(bytes(PIECE_BYTES))


@pytest.mark.parametrize(
    ("role", "destination", "why"),
    [
        ("user", ACTOR, "it belongs to ann"),
        ("worker", RelayDestination("w"), "a worker's token"),
        (None, RelayDestination("127.0.0.1:9"), "its worker has left"),
        (None, RelayDestination("w", "unknown", 1), "no such actor"),
        (None, RelayDestination("w", "actor", 2), "no such actor"),
        (None, RelayDestination("w", "command", 1), "no such actor"),
    ],
)
def test_it_leads_only_to_workers_and_to_the_callers_own_running_actors(scene, role, destination, why):
    scene.tell(OPEN, 1, destination.attempt, destination.encode(), scene.rig.member("bob", role) if role else None)
    assert why in scene.why_closed(1)
    scene.server.setblocking(False)
    with pytest.raises(BlockingIOError):
        scene.server.accept()


def test_a_worker_that_names_another_kind_of_server_gets_no_connection_to_it(scene):
    far = scene.open(1, RelayDestination("w"), greeting=b"")
    scene.tell(DATA, 1, data=b"GET /")
    scene.round_trip(2)
    far.sendall(b"220 ready")
    assert "is not xparl" in scene.why_closed(1)
    with pytest.raises(ConnectionResetError):
        far.recv(10)


def test_revoking_a_token_ends_its_pipes(scene):
    far = scene.open(1)
    until(lambda: scene.data(1), "the greeting")
    scene.rig.owner.ask(m.RevokeToken("ann"))
    scene.tell(DATA, 1, data=b"late")
    assert far.recv(10) == b"" and scene.messages[0].fatal


def test_a_client_that_does_not_read_is_sent_one_window_and_holds_up_nobody(scene):
    fars = [scene.open(pipe) for pipe in range(6)]

    def sent():
        list(map(flood, fars))
        return sum(len(scene.data(pipe)) for pipe in range(6))

    until(lambda: sent() >= relay.SHARED_WINDOW_BYTES, "the window to fill")
    for pipe in range(10, 20):
        assert sent() <= relay.SHARED_WINDOW_BYTES + 6 * PIECE_BYTES
        scene.round_trip(pipe)


def test_a_client_that_sends_past_its_window_is_cut_off(scene):
    scene.open(1, greeting=b"")
    for _ in range(relay.PIPE_WINDOW_BYTES // PIECE_BYTES + 1):
        scene.tell(DATA, 1, data=bytes(PIECE_BYTES))
    assert "more than it has room for" in scene.why_closed(1)


def test_what_was_sent_before_an_end_arrives_whole_and_in_order(scene):
    data = random.Random(0).randbytes(relay.PIPE_WINDOW_BYTES)
    far = scene.open(1)
    until(lambda: scene.data(1), "the greeting")
    for start in range(0, len(data), PIECE_BYTES):
        scene.tell(DATA, 1, data=data[start : start + PIECE_BYTES])
    scene.tell(CLOSE, 1)
    far.sendall(b"unread")
    with far.makefile("rb") as file:
        assert file.read() == data

    far = scene.open(2)
    scene.tell(ACK, 2, 1 << 30)
    far.sendall(data[:PIECE_BYTES])
    far.close()
    assert (scene.why_closed(2), scene.data(2)) == ("", GREETING + data[:PIECE_BYTES])


def test_damaged_frames_end_only_their_senders_pipes(scene):
    rng, owner = random.Random(0), scene.rig.owner
    far = scene.open(1, sender=owner)
    for _ in range(500):
        with contextlib.suppress(m.BadMessage):
            frame = relay.pack(rng.randrange(7), rng.randrange(3), rng.randrange(9), rng.randbytes(rng.randrange(9)))
            scene.relay.on_frame(scene.ann.peer, memoryview(frame[: rng.randrange(2, 30)]))
    scene.tell(DATA, 1, data=b"still", sender=owner)
    assert far.recv(10) == b"still"
    scene.relay.on_disconnect(owner.peer)
    assert far.recv(10) == b""
