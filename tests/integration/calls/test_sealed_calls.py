"""Large values over a sealed connection, made directly and through the relay."""

import random
import sys

import numpy
import pytest

import remote
from remote.client.handle import lease_of
from remote.transport.sealing import SealedSocket
from tests.support.probe import LazyProbe, Probe
from tests.support.waiting import until

ARRAY = numpy.arange(1_000_003)


@pytest.fixture(scope="module", params=["tcp", "relay"], autouse=True)
def transport(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XPARL_TRANSPORT", request.param)
        with remote.connect(cpu_num=1, gpu_num=0):
            yield


def sealed(probe):
    remote.call(probe.run, len, ARRAY).get()
    until(lambda: remote.call(probe.pid).get() and lease_of(probe).call_queue.channel.sealed, "the sealed connection")
    return probe


def test_large_values_go_sealed_in_both_directions_and_keep_their_place_among_small_ones(monkeypatch):
    probe, sizes = sealed(LazyProbe()), random.Random(0).choices([0, 100, 70_000, 3_000_000], [8, 8, 4, 1], k=200)
    moved = {"send": 0, "receive_into": 0}

    def count(name):
        method = getattr(SealedSocket, name)

        def counting(self, chunk):
            done = method(self, chunk)
            moved[name] += len(chunk) if done or name == "send" else 0
            return done

        monkeypatch.setattr(SealedSocket, name, counting)

    for name in moved:
        count(name)
    sent = [numpy.full(size, number, numpy.uint8) for number, size in enumerate(sizes)]
    assert all(map(numpy.array_equal, remote.gather([probe.note(array) for array in sent]), sent))
    assert moved == dict.fromkeys(moved, sum(size for size in sizes if size > 100))
    assert list(map(len, probe.seen)) == sizes


def test_a_call_with_a_changed_chunk_fails_without_running_and_the_next_connection_works(monkeypatch):
    probe, flush = sealed(Probe()), SealedSocket.flush

    def change_and_flush(self):
        if self._unsent:
            self._unsent[0] ^= 1
        return flush(self)

    with monkeypatch.context() as patch:
        patch.setattr(SealedSocket, "flush", change_and_flush)
        with pytest.raises(remote.exceptions.ClusterError, match="lost its connection"):
            probe.note(ARRAY)
    assert probe.seen == [] and numpy.array_equal(sealed(probe).echo(ARRAY), ARRAY)


def test_the_last_reply_of_an_actor_that_ends_arrives_whole():
    probe = sealed(LazyProbe())
    future = probe.run(numpy.arange, 5_000_000)
    remote.destroy(probe)
    assert numpy.array_equal(future.get(), numpy.arange(5_000_000))


def test_calls_do_without_a_sealed_connection_that_cannot_be_made(monkeypatch):
    tries = []

    def refuse(*arguments):
        tries.append(arguments)
        raise ConnectionRefusedError

    monkeypatch.setattr(SealedSocket, "dial", refuse)
    probe = Probe()
    assert numpy.array_equal(probe.echo(ARRAY), ARRAY)
    until(lambda: probe.pid() and tries, "the dial")
    assert numpy.array_equal(probe.echo(ARRAY), ARRAY) and len(tries) == 1


def test_an_actor_with_only_small_calls_does_not_import_the_cipher():
    assert not Probe().run(lambda: "cryptography" in sys.modules)
