"""The real throttle and real preemption, on a fake GPU. The jobs compete for one core in its place."""

import sys

import psutil
import pytest

import remote
from remote.exceptions import ActorDiedError
from remote.protocol import messages as m
from tests.support import batch
from tests.support.commands import Commands
from tests.support.competitors import Competitor, is_stopped
from tests.support.gpus import FakeGpu, Gpus
from tests.support.machine import Machine
from tests.support.waiting import until, until_gone

LOW_COMMAND = {"cpu": 0, "gpu": 10_000, "priority": "low"}
HIGH_COMMAND = LOW_COMMAND | {"priority": "high"}
PID_OF_ANOTHER_NAMESPACE = 1 << 23
ESCAPING = "setsid sh -c 'echo $$ > $0; sleep 600' $0 & wait"
"""A shell script with a child in a session of its own."""


class Site:
    def __init__(self, machine, *flags):
        self.machine, self.gpus = machine, Gpus(machine.folder / "gpus", [FakeGpu(gib=16)])
        machine.start("--cpu_num", 2, "--gpu_num", "all", *flags, env=self.gpus.env)
        self.commands = Commands(machine)
        self.token = machine.token()

    def view(self):
        return self.commands.master.ask(m.GetStatus(), m.Status).cluster

    def until_throttle(self, state):
        def reached():
            throttle = self.view().workers[0].gpus[0].throttle
            return throttle and throttle.state == state and throttle

        return until(reached, f"the throttle's state to be {state}", 90)

    def job(self, job):
        return self.commands.explain(job).job

    def escaping_low_job(self, folder):
        job = self.commands.submit("sh", "-c", ESCAPING, folder / "pid", resources=LOW_COMMAND)
        return job, int(until(lambda: (folder / "pid").exists() and (folder / "pid").read_text(), "its child"))

    def clear(self):
        live = [job.id for job in self.view().jobs if job.is_live]
        self.commands.master.ask(m.CancelJobs(live), m.Done)
        list(map(self.commands.wait, live))
        self.gpus.change(0, processes={})


@pytest.fixture(scope="module")
def shared_site(tmp_path_factory):
    machine = Machine(tmp_path_factory.mktemp("sharing"))
    try:
        site = Site(machine, "--worker_timeout", 4)
        with site.commands.master:
            yield site
    finally:
        machine.close()


@pytest.fixture
def site(shared_site):
    with remote.connect(shared_site.machine.address, token=shared_site.token):
        yield shared_site
        shared_site.clear()


def start(priority, **options):
    actor = Competitor.options(priority=priority, **options)()
    return actor, actor.pid


def test_a_low_job_is_stopped_and_continued_beside_a_high_one_and_then_runs_freely(site, tmp_path):
    (low, pid), (high, _) = start("low"), start("high")
    trained, low_trained = high.train(tmp_path / "high"), low.train(tmp_path / "low")
    site.until_throttle("sharing")
    for stopped in (True, False, True):
        until(lambda: is_stopped(pid) == stopped, "the low job's turn to change")  # noqa: B023
    assert "of the time, and the high job has" in site.job(remote.info(low).id).reason
    (tmp_path / "high").touch()
    trained.get()
    remote.destroy(high)
    (tmp_path / "low").touch()
    low_trained.get()
    assert not is_stopped(pid) and site.view().workers[0].gpus[0].throttle is None


def test_with_no_signal_the_low_job_is_held_back_and_told_but_never_taken_for_dead(site, tmp_path):
    high, _ = start("high")
    trained = high.train(tmp_path / "done", reports=False)
    low, pid = start("low")
    assert "report_progress" in site.until_throttle("no_signal").note
    until(lambda: is_stopped(pid), "the low job to be stopped")
    assert low.echo("alive").get() == "alive"
    job = remote.info(low).id
    batch.until_printed(site.machine, job, "gives no sign of its speed")
    assert (site.job(job).state, site.job(job).attempts) == ("running", 1)
    (tmp_path / "done").touch()
    trained.get()


def test_an_actors_idle_time_goes_to_all_of_the_low_jobs_processes_and_its_calls_do_not(site, tmp_path):
    _, child = site.escaping_low_job(tmp_path)
    high, _ = start("high")
    for number in range(2):
        site.until_throttle("idle")
        until(lambda: not is_stopped(child), "the low job's child to run")
        busy = high.train(tmp_path / f"{number}", reports=False)
        until(lambda: is_stopped(child), "the low job's child to be stopped")
        (tmp_path / f"{number}").touch()
        busy.get()


def test_an_actors_completed_calls_are_a_signal(site):
    (low, _), (high, _) = start("low"), start("high")

    def call_and_look():
        remote.gather([high.work(0.002) for _ in range(50)])
        throttle = site.view().workers[0].gpus[0].throttle
        return throttle and throttle.state == "sharing"

    until(call_and_look, "the high actor's speed to be known", 90)
    assert low.echo(1).get() == 1


def test_the_optimizer_steps_of_an_unchanged_command_are_a_signal(site, tmp_path):
    pytest.importorskip("torch", reason="torch is not installed")
    (tmp_path / "sitecustomize.py").write_text("WHOSE = 'the user'")
    program = """if True:
        import sys, time, sitecustomize, torch
        assert sitecustomize.WHOSE == "the user" and "remote" not in sys.modules
        weights = torch.zeros(1, requires_grad=True)
        optimizer = torch.optim.SGD([weights], lr=0.1)
        while True:
            optimizer.step()
            time.sleep(0.01)
    """
    site.commands.submit("sleep", "600", resources=LOW_COMMAND)
    high = site.commands.submit(sys.executable, "-c", program, env={"PYTHONPATH": tmp_path}, resources=HIGH_COMMAND)
    assert site.until_throttle("sharing").speed > 0 and site.job(high).state == "running"


def test_a_command_is_preempted_for_a_normal_job_and_resumes_from_its_own_checkpoint(site, tmp_path):
    script = """
        if [ -e checkpoint ]; then echo "resumed from $(cat checkpoint)"; exit; fi
        trap 'sleep 0.3; echo step 7 > checkpoint; exit 0' TERM
        echo started; sleep 600 & wait
    """
    site.machine.write("job.sh", script)
    (job,) = batch.submit(site.machine, "--priority", "low", "--n_gpu", 1, "--files", "job.sh", "--", "sh", "job.sh")
    batch.until_printed(site.machine, job, "started")
    earlier = psutil.Process(site.job(job).pid)
    normal, _ = start("normal", n_gpu=0.25)
    assert not earlier.is_running()
    assert (site.job(job).state, site.job(job).preemptions) == ("queued", 1)
    remote.destroy(normal)
    assert site.commands.wait(job).state == "succeeded"
    first, _, mark, second = site.machine.xparl("logs", job).stdout.splitlines()
    assert (first, second) == ("started", "resumed from step 7") and "attempt 2 begins" in mark


def test_an_actor_that_ignores_sigterm_is_killed_to_be_preempted_and_its_caller_is_told_why(site):
    low, _ = start("low")
    low.ignore_sigterm().get()
    pending = low.train("never", reports=False)
    start("normal")
    with pytest.raises(ActorDiedError, match="was preempted by a job of higher priority"):
        pending.get()


def test_a_low_job_that_outgrows_its_booking_is_preempted_and_the_high_one_goes_on(site):
    high, high_pid = start("high", gpu_memory="8GiB")
    low, low_pid = start("low", gpu_memory="4GiB", max_restarts=1)
    pending = low.train("never", reports=False)
    site.gpus.change(0, processes={high_pid: 2, low_pid: 10})
    with pytest.raises(ActorDiedError, match="it held 10 GiB of GPU memory and had booked 4 GiB"):
        pending.get()
    site.gpus.change(0, processes={high_pid: 2})
    until(lambda: any("11 GiB of GPU memory" in job.reason for job in site.view().jobs), "it to wait for more room")
    assert high.echo(1).get() == 1
    remote.destroy(high)
    assert low.echo(2).get() == 2


@pytest.mark.parametrize("priority", ["normal", "high"])
def test_a_low_job_that_fills_its_gpu_is_preempted_even_where_the_driver_hides_whose_memory_it_is(site, priority):
    def gpu():
        return site.view().workers[0].gpus[0]

    until(lambda: not gpu().memory_used, "the GPU to be empty")
    low, _ = start("low")
    pending = low.train("never", reports=False)
    site.gpus.change(0, processes={PID_OF_ANOTHER_NAMESPACE: 12})
    until(lambda: gpu().memory_used, "the memory to be seen")
    start(priority)
    with pytest.raises(ActorDiedError, match="was preempted by a job"):
        pending.get(timeout=60)


def test_a_stopped_job_does_not_outlive_its_worker(machine, tmp_path):
    site = Site(machine)
    with site.commands.master:
        _, child = site.escaping_low_job(tmp_path)
        site.commands.submit("sleep", "600", resources=HIGH_COMMAND)
        until(lambda: is_stopped(child), "the low job to be stopped")
    stopped = psutil.Process(child)
    machine.daemons("worker")[0].kill()
    until_gone([stopped])
