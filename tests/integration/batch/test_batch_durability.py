"""Once `submit` has printed an id, the job outlasts the death of the master or of its worker."""

import pytest

from tests.support.batch import HELD, files_in, listed, submit, until_printed
from tests.support.faults import QUICK, kill
from tests.support.hosts import Network
from tests.support.waiting import until


def start_again(machine, *flags):
    machine.start(*flags, port=int(machine.address.rpartition(":")[2]))


def test_every_printed_id_survives_a_killed_master_and_submit_goes_on(machine):
    machine.start("--cpu_num", 0)
    masters = machine.daemons("master")
    # More ids than a pipe holds, so it cannot finish before the kill.
    submitter = machine.spawn("-m", "remote", "submit", "--array", "1-12000", "true")
    printed = [submitter.stdout.readline().strip()]
    kill(*masters)
    start_again(machine, "--cpu_num", 0)
    printed += submitter.stdout.read().split()
    assert submitter.wait(60) == 0
    kill(*machine.daemons("master"))
    start_again(machine, "--cpu_num", 0)
    jobs = listed(machine)
    assert list(jobs) == printed and [job["item"] for job in jobs.values()] == [str(n) for n in range(1, 12001)]


def test_run_wait_and_their_job_ride_out_a_master_restart(machine):
    machine.start("--cpu_num", 1)
    script = f"{HELD}; echo done; exit 5"
    runner = machine.spawn("-m", "remote", "run", "--name", "held", "sh", "-c", script, "go")
    assert runner.stdout.readline() == "attempt 1\n"
    (failing,) = submit(machine, "--host", "elsewhere", "true")
    machine.xparl("cancel", failing)
    waiter = machine.spawn("-m", "remote", "wait", failing, "held")
    assert failing in waiter.stderr.readline()
    kill(*machine.daemons("master"))
    (machine.project / "go").touch()
    assert runner.stdout.readline() == "done\n"
    assert "is away" in waiter.stderr.readline()
    start_again(machine, "--cpu_num", 0)
    assert (runner.stdout.read(), runner.wait(60), waiter.wait(60)) == ("", 5, 1)
    assert "exited with code 5" in waiter.stderr.read()
    assert [job["attempts"] for job in listed(machine, "--name", "held").values()] == [1]


def test_queued_jobs_survive_stop_then_start_with_their_files_variables_and_order(machine):
    machine.start("--cpu_num", 0)
    source = machine.write("input", "as submitted")
    (shipped,) = submit(machine, "--files", "input", "--", "cat", "input")
    (later,) = submit(machine, "--after", shipped, "--", "printenv", "MINE", env={"MINE": "kept"})
    source.unlink()
    machine.xparl("stop")
    start_again(machine, "--cpu_num", 2)
    machine.xparl("wait", later)
    assert [machine.xparl("logs", job).stdout for job in (shipped, later)] == ["as submitted", "kept\n"]
    jobs = listed(machine)
    assert jobs[shipped]["ended_at"] <= jobs[later]["started_at"]


def test_jobs_that_stop_finds_running_count_as_lost(machine):
    machine.start("--cpu_num", 2)
    machine.write("input", "")
    for flags in ((), ("--files", "input")):
        until_printed(machine, *submit(machine, *flags, "--", "sh", "-c", HELD, "never"), "attempt 1")
    machine.xparl("stop")
    start_again(machine, "--cpu_num", 0)
    in_place, shipped = listed(machine).values()
    assert (in_place["state"], shipped["state"]) == ("failed", "queued") and "lost" in in_place["reason"]


def test_in_the_submitters_folder_a_lost_job_fails_unless_it_has_retries(machine):
    machine.start("--cpu_num", 2)
    (bare,) = submit(machine, "sh", "-c", HELD, "go")
    (retried,) = submit(machine, "--retries", 1, "sh", "-c", HELD, "go")
    for job in (bare, retried):
        until_printed(machine, job, "attempt 1")
    kill(*machine.daemons("worker"))
    assert "was lost" in machine.xparl("wait", bare, check=False).stderr
    machine.xparl("connect", "--address", machine.address, "--cpu_num", 1)
    until_printed(machine, retried, "attempt 2")
    (machine.project / "go").touch()
    machine.xparl("wait", retried)
    assert [(job["state"], job["attempts"]) for job in listed(machine).values()] == [("failed", 1), ("succeeded", 2)]


@pytest.fixture
def network(tmp_path):
    with Network(tmp_path) as network:
        network.host("head").start("--cpu_num", 0, *QUICK)
        yield network


def join(network, name):
    node = network.host(name, env={"PLACE": name})
    node.join(network.hosts[0], "--cpu_num", 1)
    return node


def test_files_go_to_a_worker_that_shares_no_disk_and_results_come_home(network):
    head = network.hosts[0]
    join(network, "node")
    head.write("shout.sh", '#!/bin/sh\nmkdir out; tr a-z A-Z < "$1" > "out/$PLACE"').chmod(0o755)
    head.write("in/a b", "one"), head.write("in/é", "two")
    jobs = submit(head, "--files", "shout.sh", "--each", "in/*", "--", "./shout.sh", "{}")
    head.xparl("wait", "shout.sh")
    head.xparl("fetch", "shout.sh", "--to", "results")
    assert files_in(head.project / "results") == {f"{jobs[0]}/out/node": b"ONE", f"{jobs[1]}/out/node": b"TWO"}
    result = head.xparl("run", "true", check=False)
    assert result.returncode == 1 and str(head.project) in result.stderr and "--files" in result.stderr


def test_a_cut_off_workers_job_runs_elsewhere_and_only_that_result_counts(network):
    head, first = network.hosts[0], join(network, "first")
    head.write("input", "")
    script = f'{HELD}; echo "$XPARL_ATTEMPT" > "$PLACE"; touch /tmp/finished'
    runner = head.spawn("-m", "remote", "run", "--files", "input", "--", "sh", "-c", script, "/tmp/go")
    assert runner.stdout.readline() == "attempt 1\n"
    network.cut(first)
    first.path("/tmp/go").touch()
    until(first.path("/tmp/finished").exists, "the first attempt to finish, unheard")
    second = join(network, "second")
    until_printed(head, "sh", "attempt 2")
    assert runner.stdout.readline() == "attempt 2\n"
    network.heal()
    until(lambda: len(head.status()["workers"]) == 2, "the first worker's return")
    second.path("/tmp/go").touch()
    assert (runner.stdout.read(), runner.wait(60)) == ("", 0)
    (job,) = listed(head).values()
    assert (job["state"], job["attempts"], job["hostname"]) == ("succeeded", 2, "second")
    head.xparl("fetch", job["id"])
    (earlier,) = (head.project / job["id"]).glob("_on_first_*")
    assert files_in(head.project / job["id"]) == {"second": b"2\n", f"{earlier.name}/first": b"1\n"}
