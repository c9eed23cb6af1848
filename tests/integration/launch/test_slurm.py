"""`xparl launch slurm`, on a real Slurm."""

import contextlib
import re
import sys
import time
from pathlib import Path

import pytest

from remote.resources import MIB
from tests.support import slurm as real
from tests.support.batch import HELD, listed, submit
from tests.support.cartpole import progress, run_example
from tests.support.faults import kill
from tests.support.gpus import FakeGpu, Gpus
from tests.support.hosts import Network
from tests.support.refusal import refusal
from tests.support.waiting import until, until_gone

TOO_BIG = """
    import remote
    remote.connect()
    remote.remote_class(n_cpu=2)(type("Big", (), {}))()
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    real.require()
    with Network(tmp_path_factory.mktemp("slurm%j")) as network:
        head = network.host("head")
        head.env |= Gpus(head.folder / "gpus", [FakeGpu(), FakeGpu()]).env
        with contextlib.closing(real.Slurm(head.folder / "slurm", 8, head, mib=8000, gpus=2)) as slurm:
            yield head, slurm


@pytest.fixture
def slurm(site):
    return site[1]


@pytest.fixture
def head(site):
    """Runs a master with no worker. Its launches end with the test."""
    head, slurm = site
    if not head.daemons("master"):
        head.start("--cpu_num", 0)
    yield head
    for launcher in head.daemons("launcher"):
        launcher.terminate()
    slurm.run("scancel", "--name=other")
    until(lambda: not head.daemons("launcher") and not slurm.queue(), "the launches to end")
    assert not list(head.home.glob("hosts/*/slurm/*"))


def launch(head, *args, **options):
    return head.xparl("launch", "slurm", *args, **options).stdout


def log(said):
    return Path(said.rpartition(" is logged in ")[2].strip()).read_text()


def assert_nothing_is_kept(head):
    assert not list(head.home.glob("hosts/*/slurm/*"))
    assert not head.daemons("master") or "slurm-" not in head.xparl("token", "list").stdout


def test_a_worker_offers_exactly_its_allocation_and_runs_cartpole(head, slurm):
    other = slurm.run("sbatch", "--parsable", "-Jother", "--gres=gpu:1", "--wrap=sleep 600").strip()
    until(lambda: slurm.queue()[other] == "RUNNING", "somebody else to hold GPU 0")
    inherited = {"SLURM_MEM_PER_NODE": "7777", "SQUEUE_PARTITION": "another", "XPARL_TOKEN": head.token()}
    flags = "--workers=1", "--cpu_num=4", "--gpu_num=1", "--wait=2m", "--", "--mem-per-cpu=500", "--time=30"
    flags += "--gres-flags=disable-binding", "--ntasks=1"
    assert re.search(r"job \d+ joined: worker \w+ offers 4 CPUs and 1 GPU of head", launch(head, *flags, env=inherited))
    (worker,), (job,) = head.status()["workers"], set(slurm.queue()) - {other}
    assert (worker["memory"]["total"], [gpu["index"] for gpu in worker["cards"]]) == (2000 * MIB, [1])
    assert worker["origin"] == f"slurm:{job}" and 25 * 60 < worker["ends_at"] - time.time() <= 30 * 60

    shown = [slurm.run("scontrol", "show", "job", job), slurm.run("scontrol", "write", "batch_script", job, "-")]
    shown += [path.read_text() for path in head.home.glob("hosts/*/slurm/*/*.log")]
    shown += [repr((process.cmdline(), process.environ())) for process in head.daemons("worker")]
    assert len(shown) == 4 and "xparl1-" not in "".join(shown)
    assert len(progress(run_example(head, "--generations", 1, check=False))) == 1

    shown = head.xparl("run", "--files", head.write("empty", "").name, "--", "env").stdout
    assert f"SLURM_JOB_ID={job}" in shown and not re.search("SLURM_(NTASKS|PROCID)", shown)

    (too_long,) = submit(head, "--time_limit", "1h", "--", "true")
    assert listed(head)[too_long]["attempts"] == 0
    head.xparl("cancel", too_long)


def test_stopping_the_cluster_cancels_its_allocations_and_no_others(head, slurm):
    other = slurm.run("sbatch", "--parsable", "-Jother", "--hold", "--wrap=true").strip()
    assert "is pending" in launch(head, "--workers", 2, "--cpu_num", 8, "--wait", 0)
    until(lambda: head.daemons("worker"), "the first worker")
    assert sorted(slurm.queue().values()) == ["PENDING", "PENDING", "RUNNING"]
    (launcher,) = head.daemons("launcher")
    head.daemons("master")[0].terminate()  # as from another machine, where `stop` would not see the launcher
    until_gone([launcher])
    until(lambda: list(slurm.queue()) == [other], "only the other job to be left")
    assert_nothing_is_kept(head)

    head.start("--cpu_num", 0)
    assert_nothing_is_kept(head)
    launch(head, "--workers", 1, "--wait", 0, "--", "--hold")
    kill(*head.daemons("launcher"))
    assert "Cancelled the Slurm jobs named xparl-" in head.xparl("stop").stdout
    assert list(slurm.queue()) == [other]


def test_workers_are_added_while_requests_wait_and_leave_when_idle(head, slurm):
    said = launch(head, "--workers", 0, "--max_workers", 2, "--idle_timeout", 1)
    assert not slurm.queue()
    gate = head.project / "gate"
    jobs = submit(head, "--array", "1-3", "--", "sh", "-c", HELD, gate)
    until(lambda: len(head.daemons("worker")) == 2, "two workers", 90)
    assert len(slurm.queue()) == 2
    assert "can never start" in head.script(TOO_BIG, check=False).stderr
    gate.touch()
    head.xparl("wait", *jobs)
    until(lambda: log(said).count("without a job") == 2, "both to leave")
    assert not slurm.queue() and log(said).count("submitted Slurm job") == 2 and head.daemons("launcher")


def test_a_cancelled_allocation_is_named_and_its_launcher_ends(head, slurm):
    said = launch(head, "--workers", 1, "--cpu_num", 8, "--wait", "2m")
    jobs, (allocation,) = submit(head, "--array", "1-8", "--", "sleep", 600), slurm.queue()
    until(lambda: sum(process.name() == "sleep" for process in head.processes()) == 8, "the jobs to run")
    slurm.run("scancel", allocation)
    until(lambda: not head.daemons("launcher"), "the launcher to end")
    assert f"Slurm job {allocation} was cancelled" in log(said)
    reasons = {job["reason"] for job in map(listed(head).get, jobs)}
    assert reasons == {
        f"was lost: its worker on head was stopped: Slurm job {allocation} was cancelled or ran out of time"
    }


def test_a_rejected_sbatch_and_a_worker_that_cannot_start_are_explained(head, slurm):
    said = refusal(head, "launch", "slurm", "--workers", 2, "--", "--partition", "nowhere")
    assert said.startswith("sbatch failed: invalid partition specified: nowhere")
    said = refusal(head, "launch", "slurm", "--workers", 1, "--wait", "2m", "--preload", "no_such_module")
    assert "failed before its worker joined" in said and "no_such_module" in said
    assert not slurm.queue() and not head.daemons("launcher")
    assert_nothing_is_kept(head)


def test_a_launch_that_must_wait_for_a_node_is_accepted(head, slurm):
    slurm.run("scontrol", "update", "NodeName=head", "State=DRAIN", "Reason=test")
    try:
        launch(head, "--workers", 0, "--max_workers", 1)
        assert not slurm.queue()
        assert "is pending" in launch(head, "--workers", 1, "--wait", 0)
    finally:
        slurm.run("scontrol", "update", "NodeName=head", "State=RESUME")
    said = refusal(head, "launch", "slurm", "--workers", 0, "--max_workers", 1, "--", "--partition", "nowhere")
    assert "invalid partition" in said


def test_a_plain_connect_in_an_allocation_offers_only_that(head, slurm):
    script = f"--wrap=exec {sys.executable} -m remote connect --foreground"
    slurm.run("sbatch", "-Jother", "--cpus-per-task=3", "--mem=700", script)
    (worker,) = until(lambda: head.daemons("worker") and head.status()["workers"], "the worker", 90)
    assert (worker["cpu"]["total"], worker["memory"]["total"], worker["ends_at"]) == (3, 700 * MIB, None)
