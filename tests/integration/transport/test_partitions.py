"""Silent partitions between real test hosts."""

import time

import pytest

from tests.support.console import Console
from tests.support.faults import frozen, until_workers
from tests.support.hosts import Network
from tests.support.waiting import is_running, until, until_gone


def cluster_on(network, *flags):
    """A master, a worker and a client's machine, each a host of its own."""
    head, node, laptop = map(network.host, ("head", "node", "laptop"))
    head.start("--cpu_num", 0, *flags)
    node.join(head, "--cpu_num", 2)
    laptop.login(head)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Network(tmp_path_factory.mktemp("partitions")) as network:
        cluster_on(network, "--worker_timeout", 3, "--client_timeout", 4)
        yield network


@pytest.fixture
def network(shared):
    yield shared
    shared.heal()
    until_workers(shared.hosts[0], 1)


@pytest.fixture
def client(network):
    console = Console(network.hosts[2])
    yield console
    network.heal()
    console.exit()
    network.hosts[0].until_all_free()


def test_a_worker_that_is_cut_off_ends_what_was_given_up_on_and_then_rejoins(network, client):
    head, node, _ = network.hosts
    processes = list(map(node.process, client("a = start(); [a.pid().get(), *a.descendants().get()]")))
    client("b = start(max_restarts=1); b.add(5).get(); call = a.run('time.sleep(1000)')")
    network.cut(node)
    error = client.error("call.get()")
    assert error.startswith("ActorDiedError") and "its worker on node" in error
    until_workers(head, 0)
    assert all(map(is_running, processes))
    network.heal()
    assert client("[b.add(1).get(), remote.info(b).restarts]") == [1, 1]
    assert not any(map(is_running, processes))


def test_a_client_stops_calling_an_actor_that_the_master_has_given_up_on(network, client):
    head, node, _ = network.hosts
    process = node.process(client("a = start(); a.pid().get()"))
    network.cut(head, node)
    assert "its worker on node" in client.error("while True: a.add(1).get(); time.sleep(0.05)")
    network.heal()
    until_gone([process])


def test_a_connection_cut_while_both_reach_the_master_fails_pending_calls_and_repeats_none(network, client):
    _, node, laptop = network.hosts
    go = node.project / "go"
    client(
        f"""a = start(); a.echo(0).get(); calls = [a.run("note('{go}.x', 1) or await_file('{go}') or self.echo(1)")]"""
    )
    until(go.with_suffix(".x").exists)
    network.cut(node, laptop)
    go.touch()
    client("calls += [a.echo(2), a.echo(3)]")
    assert client.error("calls[0].get(timeout=0.2)").startswith("FutureObjectEmpty")
    for error in client("outcomes(calls)"):
        assert error.startswith("ClusterError") and "may or may not have run" in error
    assert client("a.echo(4).get(); a.seen") == [0, 1, 4]
    assert "is relayed by the master" in client.output


def test_a_far_actor_gets_its_creators_files_after_their_idle_connection_was_cut(network, client):
    head, node, laptop = network.hosts
    other = Console(head)
    client("a = start(name='reader'); a.add(1).get()")
    other("a = remote.get_actor('reader'); a.add(1).get()")
    network.cut(node, laptop)
    laptop.write("written_later.txt", "news")
    assert other("""a.run("Path('written_later.txt').read_text()").get()""") == "news"
    other.exit()


def test_an_actor_that_cannot_be_reached_can_still_be_destroyed(network, client):
    _, node, laptop = network.hosts
    process = node.process(client("a = start(); a.pid().get()"))
    network.cut(node, laptop)
    client("remote.destroy(a)")
    assert not is_running(process)


def test_a_client_that_is_cut_off_loses_its_actors_and_is_told_when_it_returns(network, client):
    head, node, laptop = network.hosts
    process = node.process(client("a = start(); a.pid().get()"))
    network.cut(laptop)
    until_gone([process])
    head.until_all_free()
    network.heal()
    assert client("start().add(1).get()") == 1
    assert "its client died" in client.error("a.add(1).get()")


def test_a_short_stall_loses_and_repeats_nothing(tmp_path):
    with Network(tmp_path) as network:
        cluster_on(network, "--worker_timeout", 15)
        _, node, laptop = network.hosts
        client = Console(laptop)
        client("a = start(); a.add(0).get()")
        client.begin("""
            calls = []
            while not os.path.exists("enough"):
                calls.append(a.echo((len(calls), "x" * 5000)))
                time.sleep(0.005)
            [number for number, _ in remote.gather(calls)], [number for number, _ in a.seen]
        """)
        network.cut(node)
        time.sleep(3)
        network.heal()
        laptop.write("enough", "")
        answered, seen = client.finish()
        assert answered == seen == list(range(len(seen))) and seen


def test_a_client_outlasts_a_cut_from_the_master_that_is_shorter_than_its_timeout(tmp_path):
    with Network(tmp_path) as network:
        cluster_on(network, "--worker_timeout", 2, "--client_timeout", 30)
        head, _, laptop = network.hosts
        client = Console(laptop)
        client("a = start(); a.add(1).get()")
        process = laptop.inside(client.process)

        def connections():
            return {each.laddr for each in process.net_connections() if each.raddr and each.raddr.ip == head.ip}

        before = connections()
        network.cut(head, laptop)
        time.sleep(8)
        assert client("a.add(1).get()") == 2
        with frozen(process):
            assert connections() == before
