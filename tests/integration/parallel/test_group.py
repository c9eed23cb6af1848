"""`remote.group`, and a pool that loses a worker, on two workers of 2 CPUs each."""

import contextlib
import os
import signal
import threading

import pytest

import remote
from remote.exceptions import ActorDiedError, ResourceError
from remote.system import ports
from tests.support import faults
from tests.support.console import Console
from tests.support.pool_subject import Hand
from tests.support.probe import Probe, hold, reached
from tests.support.ranks import Rank
from tests.support.waiting import until

PORTS = range(19_000, 19_100)
FLAGS = "--cpu_num", 2, "--port_range", f"{PORTS[0]}-{PORTS[-1]}"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with faults.running(tmp_path_factory.mktemp("head"), *FLAGS, env={"WORKER": "a"}) as machine:
        machine.xparl("connect", "--address", machine.address, *FLAGS, env={"WORKER": "b"})
        with remote.connect(machine.address, token=machine.token()):
            yield machine


@pytest.fixture
def client(cluster):
    client = remote.client.get_global_client()
    until(lambda: not client.actor_num, "earlier tests' actors to end")
    return client


def test_ranks_know_their_place_before_their_module_is_imported_and_meet_in_their_constructors(client):
    ranks = remote.group(Rank, size=4, per_worker=2)
    places = remote.broadcast(ranks, "place")
    port = places[0]["MASTER_PORT"]
    assert int(port) in PORTS and [list(place.values()) for place in places] == [
        [str(rank), "4", str(rank % 2), "127.0.0.1", port] for rank in range(4)
    ]
    assert "".join(remote.broadcast(ranks, "worker")) in ("aabb", "bbaa")


def test_groups_side_by_side_have_their_own_ports_and_keep_their_classes_options(client):
    Lazy = remote.remote_class(wait=False, n_cpu=0, max_restarts=1)(Rank)
    groups = [remote.group(Lazy, 1), remote.group(Lazy, 5)]
    first, second = (remote.gather(remote.broadcast(ranks, "place")) for ranks in groups)
    assert first[0]["MASTER_PORT"] != second[0]["MASTER_PORT"] and ports.is_reserved(int(first[0]["MASTER_PORT"]))
    workers = remote.gather(remote.broadcast(groups[1], "worker"))
    assert [int(place["LOCAL_RANK"]) for place in second] == [workers[:n].count(workers[n]) for n in range(5)]
    for env, worker in zip(remote.gather(remote.broadcast(groups[1], "variables")), workers, strict=True):
        node = env["LOCAL_WORLD_SIZE"], env["GROUP_RANK"], env["GROUP_WORLD_SIZE"]
        assert tuple(map(int, node)) == (workers.count(worker), worker != workers[0], 2)


@pytest.mark.parametrize(
    ("trouble", "error"),
    [
        (lambda: {}["missing"], KeyError),
        (lambda: os._exit(3), ActorDiedError),
        (lambda: threading.Timer(0.1, os._exit, [3]).start(), ActorDiedError),
    ],
    ids=["raises", "dies", "dies once it is built"],
)
def test_one_ranks_error_ends_those_that_wait_for_it(client, capsys, trouble, error):
    with pytest.raises(error):
        remote.group(Rank, 3, args=(trouble,))
    assert client.actor_num == 0 and "never read" not in capsys.readouterr().err


@pytest.mark.parametrize("step", ["remote.client.actor_definition.StateSender", "remote.client.handle.new_handle"])
def test_an_interrupt_while_a_rank_is_requested_leaves_no_request(client, monkeypatch, step):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt) as held:
        patch.setattr(step, interrupt)
        remote.group(Rank, 2)
    assert held.traceback and client.actor_num == 0


def test_a_group_that_does_not_fit_takes_nothing(client):
    with pytest.raises(ResourceError, match=r"can never start.*3 to a worker"):
        remote.group(Rank, 3, per_worker=3)
    holder = Probe.options(n_cpu=1)()
    with pytest.raises(ResourceError, match="not room for all of them"):
        remote.group(Rank, 4, start_timeout=0.2)

    def interrupt():
        until(lambda: client.actor_num == 5)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        remote.group(Rank, 4)
    assert client.actor_num == 1 and holder.echo(1) == 1


def test_a_port_range_with_no_port_to_spare_is_named(client):
    last = ports.claim((PORTS[0], PORTS[-1]))  # for rank 0 itself to listen on
    with contextlib.ExitStack() as promises:
        for lock in filter(None, map(ports._lock, PORTS)):
            promises.enter_context(lock)
        last.lock.close()
        with pytest.raises(ResourceError, match=r"no free port for MASTER_PORT.*--port_range"):
            remote.group(Rank, 1)


def test_two_users_never_each_hold_half(cluster, client):
    token = cluster.add_user("guest")
    consoles = [Console(cluster), Console(cluster, f"remote.connect({cluster.address!r}, token={token!r})")]
    holders = [Probe.options(n_cpu=1)() for _ in range(4)]
    for console in consoles:
        console.begin("ranks = remote.group(Subject, 3)")

    def ranks(state):
        return [job["user"] for job in cluster.status()["jobs"] if job["name"] == "Subject" and job["state"] == state]

    until(lambda: len(ranks("queued")) == 6)
    for holder in holders[:2]:
        remote.destroy(holder)
    assert ranks("running") == []
    for holder in holders[2:]:
        remote.destroy(holder)
    winners = until(lambda: ranks("running"))
    assert winners == winners[:1] * 3
    for console in reversed(consoles) if winners[0] == "guest" else consoles:
        console.finish()
        console.exit()


def test_mistakes_are_named(client):
    for options, text in [({"size": 0}, "size"), ({"per_worker": 0}, "per_worker"), ({"name": "x"}, "option name")]:
        with pytest.raises(ValueError, match=text):
            remote.group(Rank, **{"size": 2, **options})


def test_a_pool_goes_on_when_a_worker_dies_and_grows_when_another_joins(cluster, client, tmp_path):
    def worker_after(gate):
        hold(gate)
        return os.environ["WORKER"]

    def workers_at_once(names):
        gates = [tmp_path / name for name in names]
        results = pool.imap("run", [(worker_after, gate) for gate in gates], retries=1)
        until(lambda: all(map(reached, gates)))
        return gates, results

    with remote.Pool(Hand, 2, n_cpu=2) as pool:
        pool.set_state("first", 1)
        gates, results = workers_at_once("12")
        faults.kill(*(worker for worker in cluster.daemons("worker") if worker.environ()["WORKER"] == "b"))
        faults.until_workers(cluster, 1)
        for gate in gates:
            gate.touch()
        assert list(results) == ["a", "a"]
        cluster.xparl("connect", "--address", cluster.address, *FLAGS, env={"WORKER": "b"})
        gates, results = workers_at_once("34")
        for gate in gates:
            gate.touch()
        assert sorted(results) == ["a", "b"] and pool.broadcast("story", 0) == [["first 1"]] * 2
