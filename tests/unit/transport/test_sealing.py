"""Sealed chunks that somebody changes, repeats, reorders or cuts, and the port at which their connections begin."""

import random
import socket
from collections import deque

import pytest

from remote.calls import stream as s
from remote.calls.sealed_chunks import SealedChunks
from remote.protocol.messages import BadMessage
from remote.transport.event_loop import EventLoop
from remote.transport.sealed_port import LEAST_PORTS, SealedPort
from remote.transport.sealing import CHUNK_BYTES, GREETING, SealedSocket, Secrets

CHUNKS = [bytes([number]) * 1000 for number in (1, 1, 2)]


@pytest.fixture
def pair():
    """Makes pairs of connected sockets."""
    made = []
    yield lambda: made.append(socket.socketpair()) or made[-1]
    for first, second in made:
        first.close()
        second.close()


def on_the_wire(pair, secrets):
    near, far = pair()
    sender = SealedSocket(near, secrets.dialler_key, secrets.acceptor_key)
    return [sender.send(chunk) and far.recv(2000) for chunk in CHUNKS]


def received(pair, keys, wire):
    """Returns the chunks that were accepted, and the error that came after them."""
    near, far = pair()
    far.sendall(b"".join(wire))
    far.close()
    receiver, target, accepted = SealedSocket(near, *keys), memoryview(bytearray(1000)), []
    with pytest.raises(BadMessage) as error:
        while receiver.receive_into(target):
            accepted.append(bytes(target))
    return accepted, str(error.value)


def flipped(chunk, position):
    changed = bytearray(chunk)
    changed[position] ^= 1
    return changed


@pytest.mark.parametrize(
    ("meddle", "good", "why"),
    [
        pytest.param(lambda a, b, c: [a, b, c], 3, "lost", id="untouched"),
        pytest.param(lambda a, b, c: [a, flipped(b, 0), c], 1, "changed", id="changed"),
        pytest.param(lambda a, b, c: [a, flipped(b, -1), c], 1, "changed", id="changed tag"),
        pytest.param(lambda a, b, c: [a, a, c], 1, "changed", id="repeated"),
        pytest.param(lambda a, b, c: [a, c, b], 1, "changed", id="reordered"),
        pytest.param(lambda a, b, c: [b, c], 0, "changed", id="left out"),
        pytest.param(lambda a, b, c: [a, b[:-1], c], 1, "changed", id="shortened"),
        pytest.param(lambda a, b, c: [a, b[:-1]], 1, "lost", id="cut inside a chunk"),
        pytest.param(lambda a, b, c: [a, b], 2, "lost", id="cut between chunks"),
    ],
)
def test_only_the_chunks_before_any_meddling_are_accepted(pair, meddle, good, why):
    secrets = Secrets.fresh(b"")
    accepted, error = received(pair, (secrets.acceptor_key, secrets.dialler_key), meddle(*on_the_wire(pair, secrets)))
    assert accepted == CHUNKS[:good] and why in error


def test_a_chunk_fits_neither_the_other_direction_nor_another_connection(pair):
    secrets, other = Secrets.fresh(b""), Secrets.fresh(b"")
    wire = on_the_wire(pair, secrets)
    assert wire[0][:1000] != wire[1][:1000] and not any(chunk[:16] in b"".join(wire) for chunk in CHUNKS)
    for keys in (secrets.dialler_key, secrets.acceptor_key), (other.acceptor_key, other.dialler_key):
        assert received(pair, keys, wire) == ([], "a sealed chunk was changed on its way")


@pytest.mark.parametrize("seed", range(5))
def test_records_keep_their_order_whichever_connection_is_ahead_and_whenever_sealing_begins(pair, seed):
    chance, secrets, (near, far) = random.Random(seed), Secrets.fresh(b""), pair()
    there, back, got = deque(), deque(), []
    sender, receiver = s.Stream(lambda frame: there.append(bytes(frame))), s.Stream(back.append)
    sealed_out = SealedChunks(SealedSocket(near, secrets.dialler_key, secrets.acceptor_key))
    receiver.sealed_in = SealedChunks(SealedSocket(far, secrets.acceptor_key, secrets.dialler_key))
    sizes = [[9 << 20], *(chance.choices([0, 1, CHUNK_BYTES, CHUNK_BYTES + 1], k=n % 3) for n in range(30))]
    sent = [[chance.randbytes(size) for size in each] if any(each) else [] for each in sizes]
    sender.outbox.extend(s.pack(s.CALL, n, "", b"x", list(map(memoryview, each))) for n, each in enumerate(sent))
    sender.flush()  # The first record is larger than the window, so only its rest is sealed.
    sender.sealed_out = sealed_out
    steps = [
        sender.flush,
        receiver.flush,
        lambda: there and got.extend(receiver.feed(there.popleft())),
        lambda: back and sender.feed(back.popleft()),
        lambda: got.extend(receiver.feed_sealed()),
    ]
    for step in chance.choices(steps, k=5000):
        step()
    assert [(record.seq, list(map(bytes, record.buffers))) for record in got] == list(enumerate(sent))
    sealed_out.close()
    receiver.sealed_in.close()


def test_sealed_chunks_cannot_be_announced_without_their_connection(pair):
    frames = []
    sender = s.Stream(frames.append)
    sender.sealed_out = SealedChunks(SealedSocket(pair()[0], bytes(32), bytes(32)))
    sender.outbox.append(s.pack(s.CALL, 1, "", b"x", [memoryview(b"y")]))
    sender.flush()
    with pytest.raises(BadMessage, match="cannot come"):
        s.Stream(print).feed(*frames)
    sender.sealed_out.close()


def test_the_port_hands_over_one_connection_for_each_ticket_and_closes_all_others():
    loop, handed = EventLoop(), []
    port = SealedPort(loop, "127.0.0.1", (0, 0))
    ticket = port.expect(handed.append)

    def is_closed_after(*parts):
        with socket.create_connection(("127.0.0.1", port.number), 10) as sock:
            loop.step(10)
            assert sock.recv(1) == GREETING
            for part in parts:
                sock.sendall(part)
                loop.step(10)
            return not handed[count:] and sock.recv(1) == b""

    count = 0
    assert is_closed_after(flipped(ticket, 0)) and not is_closed_after(ticket[:5], ticket[5:])
    count = 1
    assert is_closed_after(ticket) and len(handed) == 1
    handed[0].close()
    port.close()
    assert SealedPort(loop, "127.0.0.1", (20_000, 20_000 + LEAST_PORTS - 2)).number == 0
    loop.close()
