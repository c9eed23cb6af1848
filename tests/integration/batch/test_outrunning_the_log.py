"""Commands that print more than a worker's log holds, for `xparl run` and for drop folders."""

import contextlib
import hashlib
import subprocess

import psutil
import pytest

from tests.support.drop import Drop
from tests.support.faults import frozen, running
from tests.support.machine import SMALL_LOG_BYTES, SMALL_LOGS
from tests.support.waiting import until

PRINT = "seq 5000000"


@pytest.fixture(scope="module")
def printed():
    text = subprocess.check_output(PRINT.split(), text=True)
    assert len(text) > 2 * SMALL_LOG_BYTES
    return text


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    with running(tmp_path_factory.mktemp("head"), "--cpu_num", 2, "--worker_timeout", 3, env=SMALL_LOGS) as machine:
        yield machine


def digest(text):
    """A difference between the texts themselves would take pytest minutes to show."""
    return len(text), hashlib.sha256(text.encode()).hexdigest()


def until_held(machine):
    """Until the one `seq` has stopped getting anywhere."""
    (worker,) = machine.daemons("worker")
    written = []

    def printers():
        with contextlib.suppress(psutil.NoSuchProcess):
            return [each for each in worker.children(recursive=True) if each.name() == "seq"]

    (printer,) = until(printers, "the job to print")
    until(lambda: written.append(printer.io_counters().write_chars) or written.count(written[-1]) > 10, "a standstill")


def test_run_loses_nothing_of_jobs_that_print_faster_than_it_is_read(head, printed):
    done = head.project / "done"
    run = head.spawn("-m", "remote", "run", "--array", "1-2", "--", "sh", "-c", f"{PRINT}; touch {done}$XPARL_ITEM")
    until(done.with_name("done2").exists, "the second job, which need not wait for its turn to be shown")
    assert not done.with_name("done1").exists()
    output, errors = run.communicate(timeout=60)
    assert (run.returncode, digest(output), errors) == (0, digest(2 * printed), "")


def test_a_job_goes_on_when_its_reader_is_killed(head):
    run = head.spawn("-m", "remote", "run", "--name", "orphan", "--", *PRINT.split())
    assert run.stdout.readline() == "1\n"
    until_held(head)
    run.kill()
    head.xparl("wait", "orphan", timeout=40)


def test_a_drop_folders_result_has_all_the_output_even_across_watchers(head, printed):
    drop, first, second = Drop(head), head.project / "first", head.project / "second"
    gate = "until [ -e {} ]; do sleep 0.02; done".format
    drop.put("ann/a.in", f"{PRINT}; touch {first}; {gate(second)}; {PRINT}")
    drop.watch("--", "sh", "{}")
    drop.until(first.exists, "the first half")
    drop.kill()
    watcher = psutil.Process(drop.watch("--", "sh", "{}").pid)
    drop.until(lambda: len(watcher.net_connections()) > 2, "the next watcher to reach the worker")
    with frozen(watcher):
        second.touch()
        until_held(head)
    assert digest(drop.result("ann/a.out")["stdout.txt"]) == digest(2 * printed)
    drop.until(lambda: not any((drop.root / ".xparl/output").iterdir()), "the stored output to be removed")
    drop.kill()
