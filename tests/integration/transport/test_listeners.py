"""No listener takes anything from a peer without the token, and what passes between hosts cannot be read."""

import os
import pickle

import pytest
import zmq
from zmq.utils.monitor import recv_monitor_message

from remote.calls import stream
from remote.credentials import tokens
from remote.protocol import messages as m
from remote.system.host import Address
from remote.transport.session import Session
from tests.support.console import Console
from tests.support.hosts import Network
from tests.support.machine import Machine
from tests.support.waiting import until

REFUSALS = zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_DISCONNECTED


class Telltale:
    """Makes a folder when it is unpickled."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.fixture(scope="module", params=[(), ("--no_encryption",)], ids=["encrypted", "plain"])
def cluster(request, tmp_path_factory):
    machine = Machine(tmp_path_factory.mktemp("listeners"))
    address = Address.parse(machine.start("--cpu_num", 1, *request.param))
    client = Console(machine)
    client("a = Subject.options(name='a')()")
    token = tokens.Token.parse(machine.token(), "the test")
    with Session.with_master(address, token) as session:
        actor = session.ask(m.FindActor("a"), m.Actor)
    yield address, token, actor, client
    machine.close()


def knock(endpoint, frame, mechanism, secret, server_key):
    """Send the frame. Gives whether it was answered, or False once the connection is refused."""
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.linger = 0
        if mechanism == "password":
            socket.plain_username, socket.plain_password = b"xparl", tokens.password(secret)
        elif mechanism == "curve":
            socket.curve_serverkey, socket.curve_secretkey = server_key, secret
            socket.curve_publickey = tokens.public_key(secret)
        with socket.get_monitor_socket(REFUSALS) as monitor:
            socket.connect(endpoint)
            socket.send(frame)
            until(lambda: socket.poll(0) or (monitor.poll(0) and recv_monitor_message(monitor)), "an answer")
            socket.disable_monitor()
            return bool(socket.poll(0))


@pytest.mark.parametrize("listener", ["master", "worker", "actor over ipc", "actor over tcp"])
def test_a_listener_refuses_all_but_the_token_before_anything_is_unpickled(cluster, tmp_path, listener):
    address, token, actor, client = cluster
    worker, place = actor.route.worker, actor.route.place

    def call(telltale):
        frames = []
        sender = stream.Stream(frames.append)
        sender.outbox.append(stream.pack(stream.HELLO, 0, f"{actor.job}/1 stranger"))
        sender.outbox.append(stream.pack(stream.CALL, 1, "echo", pickle.dumps(((Telltale(telltale),), {}))))
        sender.flush()
        (frame,) = frames
        return frame

    endpoint, key, mechanism, frame = {
        "master": (f"tcp://{address}", token.master_key, "curve", lambda _: m.encode(m.Hello(), 1)),
        "worker": (f"tcp://127.0.0.1:{worker.port}", worker.key, "curve", lambda _: m.encode(m.Examine(), 1)),
        "actor over ipc": (f"ipc://{place.ipc.decode()}", place.key, "password", call),
        "actor over tcp": (
            f"tcp://127.0.0.1:{place.port}",
            place.key,
            "curve" if place.encrypted else "password",
            call,
        ),
    }[listener]
    wrong, refused = tokens.new_secret(), frame(tmp_path / "refused")
    for attempt in ("none", "password", "curve"):
        assert not knock(endpoint, refused, attempt, wrong, key)
    if mechanism == "curve":  # nor can a peer with the token talk it out of encrypting
        assert not knock(endpoint, refused, "password", token.secret, key)

    assert knock(endpoint, frame(tmp_path / "admitted"), mechanism, token.secret, key)
    if frame is call:
        until((tmp_path / "admitted").exists)
    assert client("a.echo(1)") == 1
    assert not (tmp_path / "refused").exists()


CAPTURE = """
import socket
EVERY_PROTOCOL, FORCED_BUFFER_SIZE = 3, 33
tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(EVERY_PROTOCOL))
tap.setsockopt(socket.SOL_SOCKET, FORCED_BUFFER_SIZE, 32 << 20)
tap.bind(("eth0", 0))
print(flush=True)
input()
tap.setblocking(False)
with open("captured", "wb") as file:
    try:
        while True:
            file.write(tap.recv(1 << 17))
    except BlockingIOError:
        pass
"""


@pytest.mark.parametrize(("flags", "readable"), [((), set()), (("--no_encryption",), {"argument", "result", "code"})])
def test_what_passes_between_hosts_is_encrypted(tmp_path, flags, readable):
    with Network(tmp_path) as network:
        head, node = network.host("head"), network.host("node")
        tap = node.spawn("-c", CAPTURE)
        tap.stdout.readline()
        head.start("--cpu_num", 0, *flags)
        node.join(head, "--cpu_num", 1)
        head.write("shipped.py", "# private-code")
        client = Console(head)
        client("a = Subject(); a.run('len(\"private-argument\")')")
        assert client("""a.run("'private-' + 'result'")""") == "private-result"
        assert client("""a.run("print('private-' + 'output') or Path('shipped.py').exists()")""")
        client.exit()
        assert "private-output" in client.output
        tap.communicate("\n")
        captured, token = (node.project / "captured").read_bytes(), head.token()
    assert len(captured) > 5000
    assert {
        kind for kind in ("argument", "result", "output", "code") if f"private-{kind}".encode() in captured
    } == readable
    secret = tokens.Token.parse(token, "the test").secret
    assert not any(form in captured for form in (token.encode(), secret, secret.hex().encode()))
