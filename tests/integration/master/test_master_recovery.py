"""The master is killed, and started again or not."""

import psutil
import pytest

from tests.support.console import Console
from tests.support.faults import QUICK, frozen, job_of, kill, until_workers
from tests.support.waiting import is_running, until, until_gone


class Cluster:
    def __init__(self, machine):
        self.machine, self.flags = machine, ("--cpu_num", 3, *QUICK)
        self.port = machine.start(*self.flags).partition(":")[2]

    def kill_master(self):
        kill(*self.machine.daemons("master"))

    def start_master(self):
        self.machine.start(*self.flags, port=self.port)


@pytest.fixture
def cluster(machine):
    return Cluster(machine)


def test_calls_go_on_and_nothing_is_lost_or_granted_twice(cluster, machine):
    client, creator = Console(machine), Console(machine)
    creator("start('self.total = 50', name='detached', detached=True).add(0).get()")
    creator.exit()
    client("a = start(); named = start(name='named'); remote.gather([a.add(1), named.add(7)])")
    client("queued = start(name='queued'); first = queued.add(3)")
    (worker,) = machine.status()["workers"]
    cluster.kill_master()
    assert client("[a.add(1).get() for _ in range(100)]") == list(range(2, 102))
    client("late = start(); second = late.add(4)")
    cluster.start_master()

    assert until_workers(machine, 1)[0]["id"] == worker["id"]
    newcomer = Console(machine)
    assert newcomer("[remote.get_actor(name).add(0).get() for name in ('named', 'detached')]") == [7, 50]
    until(lambda: sorted(job["state"] for job in machine.status()["jobs"]) == ["queued"] * 2 + ["running"] * 3)
    assert client("[first.done(), second.done(), a.add(1).get()]") == [False, False, 102]
    assert client("remote.destroy(a); [first.get(), second.done()]") == [3, False]
    assert client("remote.destroy(named); second.get()") == 4


def test_deaths_while_the_master_is_down_are_told_and_made_good_later(cluster, machine, tmp_path):
    client, doomed = Console(machine), Console(machine)
    orphan = psutil.Process(doomed("a = start(); child = os.fork() or time.sleep(1000); a.pid().get()"))
    child = psutil.Process(doomed("child"))
    pids = client("a, b = start(), start(max_restarts=1); [a.pid().get(), b.pid().get()]")
    ran = tmp_path / "ran"
    client(f"""calls = [each.run("(note('{ran}', 1), time.sleep(1000))") for each in (a, b)]""")
    until(lambda: ran.exists() and ran.read_text() == "1\n1\n")
    cluster.kill_master()
    doomed.process.kill()
    kill(*map(psutil.Process, pids))
    for error in client("outcomes(calls)"):
        assert error.startswith("ActorDiedError") and "SIGKILL" in error
    client("after = b.add(1)")
    cluster.start_master()
    try:
        assert client("after.get()") == 1
        until_gone([orphan])
    finally:
        kill(child)
    until(lambda: machine.status()["cpu"]["free"] == 2)
    assert ran.read_text() == "1\n1\n"


def test_nothing_waits_for_ever_on_a_master_that_stays_away(cluster, machine):
    client = Console(machine)
    client("a, b, c = start(), start(), start(max_restarts=5, start_timeout=2)")
    processes = list(map(psutil.Process, client("[each.pid().get() for each in (a, b, c)]")))
    job = client("queued = start(name='queued'); b.run('time.sleep(1000)'); remote.info(c).id")
    cluster.kill_master()
    client("remote.destroy(a); remote.destroy(b, force=True); remote.destroy(queued)")
    until_gone(processes[:2])
    assert client.error("c.run('die(7)').get()").startswith("ActorDiedError")
    for source in ("c.add(1).get()", "remote.info(c)", "Subject.options(start_timeout=0.1)()"):
        error = client.error(source)
        assert error.startswith("ResourceError") and "is absent" in error
    client("remote.destroy(c)")
    cluster.start_master()
    machine.until_all_free()
    assert job_of(machine, job)["state"] == "cancelled"


def test_callers_are_told_when_master_and_worker_both_die(cluster, machine):
    client = Console(machine)
    client("a, b = start(), start(); remote.gather([a.add(1), b.add(1)]); call = a.run('time.sleep(1000)')")
    cluster.kill_master()
    kill(*machine.daemons("worker"))
    assert "may or may not have run" in client.error("call.get()")
    assert "neither the master nor its worker answers" in client.error("remote.destroy(b, force=True)")
    cluster.start_master()
    assert client("start().add(1).get()") == 1


def test_a_stalled_master_does_not_hold_up_a_kill(cluster, machine):
    client = Console(machine)
    process = psutil.Process(client("a = start(); b = start(); b.add(1).get(); a.pid().get()"))
    with frozen(*machine.daemons("master")):
        client("remote.destroy(a, force=True)")
        assert not is_running(process)
    assert client("b.add(1).get()") == 2
    until(lambda: machine.status()["cpu"]["free"] == 2)


def test_a_client_that_holds_the_gil_through_a_restart_keeps_its_actors(cluster, machine):
    client = Console(machine)
    client("a = start(); a.add(1).get()")
    cluster.kill_master()
    with frozen(psutil.Process(client.process.pid)):  # as silent as a held GIL, and for as long as we choose
        cluster.start_master()
        until_workers(machine, 1)
        assert Console(machine)("time.sleep(4); start().add(1).get()") == 1
    assert client("a.add(1).get()") == 2
