"""A process that is busy, or stalled along with the others, is not dead; a worker that stalls alone is."""

import time

import psutil

from tests.support.console import Console
from tests.support.faults import PAST_EVERY_TIMEOUT_S, QUICK, frozen, until_workers
from tests.support.waiting import is_running, until_gone

TCP = {"XPARL_TRANSPORT": "tcp"}


def assert_nothing_was_given_up_on(machine):
    status = machine.status()
    assert [event for event in status["events"] if event["kind"] != "joined"] == []
    assert {job["state"] for job in status["jobs"]} == {"running"}


def test_holding_the_gil_past_every_timeout_is_not_death(machine):
    machine.start("--cpu_num", 2, *QUICK)
    client, newcomer = Console(machine, env=TCP), Console(machine, env=TCP)
    client(f"a = start(name='a'); a.add(1).get(); held = a.run('hold_gil({PAST_EVERY_TIMEOUT_S})')")
    client.begin(f"hold_gil({PAST_EVERY_TIMEOUT_S}); held.get()")
    assert newcomer("remote.get_actor('a').add(1).get()") == 2
    client.finish()
    assert client("a.add(1).get()") == 3
    assert_nothing_was_given_up_on(machine)


def test_pausing_the_whole_machine_kills_nothing(machine):
    machine.start("--cpu_num", 2, *QUICK)
    client = Console(machine, env=TCP)
    client("a = start(); a.add(1).get(); calls = [a.run('time.sleep(0.01) or self.add(1)') for _ in range(100)]")
    with frozen(*machine.processes()):
        time.sleep(PAST_EVERY_TIMEOUT_S)
    assert client("outcomes(calls)") == list(range(2, 102))
    assert client("b = start(); b.add(1).get()") == 1
    assert_nothing_was_given_up_on(machine)


def test_a_frozen_worker_is_given_up_on_and_ends_its_jobs_before_it_rejoins(machine):
    machine.start("--cpu_num", 1, *QUICK)
    client = Console(machine)
    processes = list(map(psutil.Process, client("a = start(); [a.pid().get(), *a.descendants().get()]")))
    (worker,) = machine.daemons("worker")
    with frozen(worker, *worker.children(recursive=True)):
        assert "was silent for 3 s" in client.error("a.add(1).get()")
        assert machine.status()["cpu"]["total"] == 0
        assert all(map(is_running, processes))
        pids = [process.pid for process in processes]
        client(f"""b = start("self.seen = [os.path.exists(f'/proc/{{pid}}') for pid in {pids}]")""")
    assert client("b.seen") == [False] * 4
    until_gone(processes)
    assert until_workers(machine, 1)[0]["pid"] == worker.pid
