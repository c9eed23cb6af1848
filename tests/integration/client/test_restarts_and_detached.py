"""`max_restarts` and `detached`."""

import psutil
import pytest

from tests.support.console import Console
from tests.support.faults import QUICK, frozen, job_of, kill, running, until_workers
from tests.support.waiting import until, until_gone


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with running(tmp_path_factory.mktemp("restarts"), "--cpu_num", 2) as machine:
        yield machine


@pytest.fixture
def client(cluster):
    console = Console(cluster)
    yield console
    console.exit()
    cluster.until_all_free()


def kill_actor(client, call="a.pid().get()"):
    """Returns once the client knows of the next attempt."""
    restarts = client("remote.info(a).restarts")
    kill(psutil.Process(client(call)))
    until(lambda: client("remote.info(a).restarts") > restarts, "the restart")


def test_calls_in_flight_fail_and_never_run_again_while_the_handle_follows(client, tmp_path):
    ran = tmp_path / "ran"
    pid = client("a = start('self.total = 100', max_restarts=1); a.add(1); a.pid().get()")
    client(f"""calls = [a.run("(note('{ran}', 1), time.sleep(1000))"), a.run("note('{ran}', 2)")]""")
    until(lambda: ran.exists() and ran.read_text())
    kill(psutil.Process(pid))
    assert all(error.startswith("ActorDiedError") for error in client("outcomes(calls)"))
    assert client("[a.add(5).get(), remote.info(a).restarts]") == [105, 1]
    assert ran.read_text() == "1\n"


def test_an_actor_stays_dead_after_its_last_restart(client):
    client("a = start(max_restarts=2)")
    for _ in range(3):
        assert client("a.add(1).get()") == 1
        assert "exited with code 7" in client.error("a.run('die(7)').get()")
    assert "exited with code 7" in client.error("a.add(1).get()")
    assert job_of(client.machine, client("remote.info(a).id"))["attempts"] == 3


def test_handles_in_other_actors_and_clients_follow(client):
    client("a = start(name='phoenix', max_restarts=1); b = start(); b.echo(a).get()")
    other = Console(client.machine)
    assert other("a = remote.get_actor('phoenix'); a.add(7).get()") == 7
    kill_actor(client)
    until(lambda: other("remote.info(a).restarts"), "the other client to hear")
    assert other("a.add(1).get()") == 1
    assert client("b.run('self.seen[0].add(1).get()').get()") == 2
    other.exit()


def test_files_and_log_are_kept_across_a_restart_on_the_same_worker(client):
    client("""a = start("note('lives', 'born'); print('life', remote.info().restarts)", max_restarts=2)""")
    kill_actor(client)
    kill_actor(client)
    assert client("""a.run("Path('lives').read_text()").get()""") == "born\n" * 3
    assert client.machine.xparl("logs", client("remote.info(a).id")).stdout == "life 0\nlife 1\nlife 2\n"
    until(lambda: "life 2" in client.output)
    assert [client.output.count(f"life {number}") for number in range(3)] == [1, 1, 1]


@pytest.mark.parametrize("wait", [True, False])
def test_an_actor_that_dies_in_its_constructor_is_built_again(client, wait):
    source = "time.sleep(0.3); remote.info().restarts < 2 and die(7)"
    client(f"a = Subject.options(wait={wait}, max_restarts=2)({source!r})")
    until(lambda: client("remote.info(a).restarts") == 2)
    assert client("remote.call(a.add, 1).get()") == 1


def test_a_constructor_that_always_dies_is_given_up_on(client):
    assert "SIGSEGV" in client.error("""Subject.options(max_restarts=2)("die('segfault')")""")


def test_a_constructor_that_raises_is_not_run_again(client, tmp_path):
    assert "ZeroDivisionError" in client.error(f"""Subject.options(max_restarts=5)("note('{tmp_path}/n', 1); 1 / 0")""")
    client.machine.until_all_free()
    assert (tmp_path / "n").read_text() == "1\n"


@pytest.mark.parametrize("force", [False, True])
def test_a_destroyed_actor_is_not_restarted(client, force):
    job = client(f"a = start(max_restarts=5); a.add(1).get(); remote.destroy(a, force={force}); remote.info(a).id")
    assert client.machine.status()["cpu"]["free"] == 2
    assert job_of(client.machine, job)["attempts"] == 1


@pytest.mark.parametrize("end", ["exit", "kill"])
def test_a_detached_actor_outlives_its_creator_and_restarts_without_it(client, end):
    creator = Console(client.machine)
    creator("a = start('self.total = 10', name='keeper', detached=True, max_restarts=1); a.add(1).get()")
    mortal = psutil.Process(creator("b = start(); b.pid().get()"))
    creator.exit() if end == "exit" else creator.process.kill()
    until_gone([mortal])
    assert client("a = remote.get_actor('keeper'); a.add(1).get()") == 12
    kill_actor(client)
    assert client("a.add(1).get()") == 11
    client("remote.destroy(a)")
    assert "no live actor" in client.error("remote.get_actor('keeper')")


def test_a_stale_attempt_leaves_its_successors_files_alone(machine):
    address = machine.start("--cpu_num", 1, *QUICK)
    client = Console(machine)
    stale = psutil.Process(client("a = start(max_restarts=1); a.pid().get()"))
    (worker,) = machine.daemons("worker")
    machine.xparl("connect", "--address", address, "--cpu_num", 1)
    with frozen(worker):
        until(lambda: client("remote.info(a).restarts"), "the restart on the second worker")
        assert client("a.add(1).get()") == 1
    until_gone([stale])
    until_workers(machine, 2)
    assert client("""a.run("os.path.exists('subject.py')").get()""")


def test_a_restarted_actor_waits_for_its_creator_and_other_callers_are_told_why(machine):
    machine.start("--cpu_num", 1, "--worker_timeout", 2, "--client_timeout", 2)
    creator, other = Console(machine), Console(machine)
    pid = creator("a = start(name='phoenix', max_restarts=1); a.pid().get()")
    other("a = remote.get_actor('phoenix'); a.add(1).get()")
    with frozen(psutil.Process(creator.process.pid)):
        kill(psutil.Process(pid))
        until(lambda: other("remote.info(a).restarts"), "the restart")
        error = other.error("a.add(100).get()")
    assert error.startswith("ClusterError") and "needs the program that made it" in error
    assert [other("a.add(1).get()"), creator("a.add(1).get()")] == [1, 2]


@pytest.mark.long
def test_a_call_waits_for_the_restart_after_the_master_and_the_worker_were_both_killed(machine):
    flags = "--cpu_num", 1, "--worker_timeout", 2
    port = machine.start(*flags).rpartition(":")[2]
    client = Console(machine)
    actor = psutil.Process(client("a = start(name='kept', detached=True, max_restarts=1); a.pid().get()"))
    kill(*machine.daemons("master"))
    kill(*machine.daemons("worker"))
    until_gone([actor])
    machine.start(*flags, port=int(port))
    assert Console(machine)("remote.get_actor('kept').add(1).get()") == 1
    assert client("a.add(1).get()") == 2
