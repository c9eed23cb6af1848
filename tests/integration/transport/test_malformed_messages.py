"""A member with a valid token sends rubbish to a master, a worker and an actor. All three carry on."""

import os
import random

import pytest
import zmq

import remote
from remote.calls import stream as s
from remote.calls.channel import actor_target
from remote.credentials.tokens import Token, public_key
from remote.protocol import limits
from remote.protocol import messages as m
from remote.system.host import Address
from remote.transport import sockets
from remote.transport.session import Session, master_target, worker_target
from tests.support.machine import Machine
from tests.support.mutation import MESSAGE_KINDS, any_message, any_records, mutate
from tests.support.waiting import until


@remote.remote_class(name="victim")
class Victim:
    def ping(self):
        return os.getpid()


class Scene:
    def __init__(self, machine):
        self.machine, self.address = machine, Address.parse(machine.start("--cpu_num", 2))
        self.token = Token.parse(machine.token(), "the test")
        self.member = Token.parse(machine.xparl("token", "add", "member").stdout, "the test")
        remote.connect(str(self.address), token=self.token.reveal())
        self.actor = Victim()
        self.pid = self.actor.ping()
        with Session.with_master(self.address, self.token) as session:
            self.found = session.ask(m.FindActor("victim"), m.Actor)
        self.daemons = machine.daemons("master") + machine.daemons("worker")

    def assert_unharmed(self):
        assert self.actor.ping() == self.pid
        assert self.machine.daemons("master") + self.machine.daemons("worker") == self.daemons
        assert Victim.options(name=None)().ping() != self.pid
        logs = [path.read_text() for path in self.machine.home.glob("hosts/*/**/*.log")]
        assert logs and not [log for log in logs if "Traceback" in log]


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    machine = Machine(tmp_path_factory.mktemp("malformed"))
    try:
        yield Scene(machine)
    finally:
        remote.disconnect(timeout=0)
        machine.close()


@pytest.fixture
def dial():
    context, opened = zmq.Context(), []

    def dial(target):
        assert target.endpoint.startswith("tcp://127.0.0.1:")
        opened.append(socket := sockets.new_socket(context, zmq.DEALER))
        socket.set(zmq.RCVTIMEO, 30_000)
        socket.set(zmq.CURVE_SERVERKEY, target.server_key)
        socket.set(zmq.CURVE_PUBLICKEY, public_key(target.secret))
        socket.set(zmq.CURVE_SECRETKEY, target.secret)
        socket.connect(target.endpoint)
        return socket

    yield dial
    context.destroy(linger=0)


def assert_cut_off_for_size(socket, size):
    monitor = socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
    socket.send(bytes(size))
    until(lambda: monitor.poll(0), "the connection to be cut")
    socket.disable_monitor()


@pytest.mark.parametrize("daemon", ["master", "worker"])
def test_a_daemon_refuses_rubbish_and_serves_on(scene, dial, daemon):
    if daemon == "master":
        target = master_target(scene.address, scene.member)
    else:
        target = worker_target(scene.found.route.worker, scene.address, scene.member.secret)
    rng, socket = random.Random(0), dial(target)
    for frame in (b"", b"\xff", bytes([m.PROTOCOL]) + b"\x91" * 1_000_000):
        socket.send(frame)
    socket.send_multipart([b"one", b"two", b"three"])
    # A member may add a worker, and a made-up one would be given the job that proves the cluster alive.
    for kind in [kind for kind in MESSAGE_KINDS if kind is not m.Register] * 5:
        frame = m.encode(any_message(rng, kind, words=("a", scene.found.job)), 1)
        socket.send(frame)
        socket.send(mutate(rng, frame))
    socket.send(m.encode(m.Closing(), last := 123_456))
    answers = [(0, None)]
    while answers[-1][0] != last:
        if (frame := socket.recv()) not in (b"", m.VERSION_FRAME):
            answers.append(m.decode(frame))
    refusals = [answer.text for _, answer in answers if isinstance(answer, m.Refused)]
    assert sum("not understood" in text for text in refusals) > 100 and "takes no Closing" in refusals[-1]
    assert_cut_off_for_size(socket, limits.CONTROL_MESSAGE_BYTES + 1000)
    scene.assert_unharmed()


def test_an_actor_rejects_rubbish_and_serves_on(scene, dial, monkeypatch):
    monkeypatch.setenv("XPARL_TRANSPORT", "tcp")
    rng, target = random.Random(0), actor_target(scene.found.route, scene.address, scene.token.secret)
    call = b"\x91" + s.pack(s.CALL, 1, "ping", b"no pickle")
    for number in range(150):
        socket = dial(target)
        if number % 5:
            socket.send(b"\x91" + s.pack(s.HELLO, 0, f"{scene.found.job}/1 caller-{number}"))
            assert s.Stream(print).feed(socket.recv())[0].kind == s.WELCOME
        socket.send(any_records(rng, spare={s.STOP}) if number % 2 else mutate(rng, call))
        socket.send_multipart([b"\xc1", b"more"])
        while s.REJECTED not in [record.kind for record in s.Stream(print).feed(socket.recv())]:
            pass
        socket.close()
    assert_cut_off_for_size(dial(target), s.FRAME_BYTES + 1000)
    scene.assert_unharmed()
