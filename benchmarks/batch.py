"""Many tiny commands, beside HyperQueue, Slurm and `xargs`, and a long queue. Run as `python -m`.

Each gets one job at a time on each core. Times run from the command that submits to the end of the last job.
"""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.harness import Row, bound, check, compare, emit, measure, xparl
from remote.access import find_master
from remote.protocol import messages as m
from remote.transport.session import Session
from tests.support import slurm

JOBS = 2000
WAITING = 100_000
SLURM_S = 40
CORES = len(os.sched_getaffinity(0))


def commands(libraries):
    ours = measure("benchmarks.batch", "brief", JOBS)
    rates = {"xparl": ours["rate"]}
    for title, name in (("HyperQueue", "hyperqueue"), ("plain Python", "spawns")):
        rates[title] = measure("benchmarks.batch", name, JOBS)["rate"]
    return [
        compare(f"{JOBS:,} `true` commands", "jobs/s", rates, at_least=1.2, peers=["HyperQueue"]),
        Row("`xparl status`, and `python -c pass`", "ms", {"xparl": ours["status"], "plain Python": ours["pass"]}),
        bound("`xparl status` over `python -c pass`", "times", ours["status"] / ours["pass"], at_most=10),
    ]


def batch(libraries):
    ours, floor = measure("benchmarks.batch", "xparl", JOBS, WAITING), measure("benchmarks.batch", "xargs", JOBS)
    rates, work = {"xparl": ours["rate"]}, f"{JOBS:,} `true` jobs"
    if slurm.missing() or os.geteuid():
        work += " (Slurm was left out: it needs root, slurm-wlm and munge)"
    else:
        theirs = measure("benchmarks.batch", "slurm", JOBS, SLURM_S)
        rates["Slurm"] = theirs["rate"]
        if theirs["finished"] < JOBS:
            work += f" (Slurm: over the {theirs['finished']} that it finished in {SLURM_S} s)"
    few, many = ours["few"], ours["many"]
    return [
        compare(work, "jobs/s", rates | {"xargs -P": floor["rate"]}, at_least=5, peers=["Slurm"]),
        bound(f"Submitting {WAITING:,}", "s", many["submit"], at_most=10),
        Row(f"Jobs run with {JOBS:,} waiting", "jobs/s", {"xparl": few["rate"]}),
        bound(f"Jobs run with {WAITING:,} waiting", "jobs/s", many["rate"], at_least=round(0.8 * few["rate"])),
        Row(f"`xparl status` with {JOBS:,} waiting", "ms", {"xparl": few["status"]}),
        bound(f"`xparl status` with {WAITING:,} waiting", "ms", many["status"], at_most=round(1.25 * few["status"])),
    ]


def timed(action, *args, **options):
    began = time.monotonic()
    action(*args, **options)
    return time.monotonic() - began


def submit(count):
    check(len(xparl("submit", "--array", f"1-{count}", "--", "true").split()) == count)


@contextlib.contextmanager
def cluster():
    xparl("start", "--host", "127.0.0.1", "--cpu_num", CORES)
    access, _ = find_master.sign_in(find_master.default_address())
    with Session.with_master(access.address, access.token) as master:
        yield master
    xparl("stop")


def counts(master):
    return master.ask(m.GetStatus(0, 0, 0), m.Status).cluster.job_counts


def until_succeeded(master, count):
    while (now := counts(master)).get("succeeded", 0) < count:
        check(not now.get("failed"))
        time.sleep(0.05)


def on_xparl_briefly(jobs):
    with cluster() as master:
        emit("rate", jobs / (timed(submit, jobs) + timed(until_succeeded, master, jobs)))
        nothing = [sys.executable, "-c", "pass"]
        pairs = [(timed(xparl, "status"), timed(subprocess.run, nothing, capture_output=True)) for _ in range(15)]
        for name, times in zip(("status", "pass"), zip(*pairs, strict=True), strict=True):
            emit(name, 1000 * statistics.median(times))


def on_xparl(jobs, waiting):
    with cluster() as master:

        def behind_a_full_cluster(count):
            blocker = xparl("submit", "--n_cpu", CORES, "--", "sleep", "600").strip()
            figures = {"submit": timed(submit, count)}
            figures["status"] = 1000 * statistics.median(timed(xparl, "status") for _ in range(5))
            check(counts(master)["queued"] == count)
            xparl("cancel", blocker)
            before = counts(master)["succeeded"]
            goal = (before // jobs + 1) * jobs
            return figures | {"rate": (goal - before) / timed(until_succeeded, master, goal)}

        emit("rate", jobs / (timed(submit, jobs) + timed(until_succeeded, master, jobs)))
        emit("few", behind_a_full_cluster(jobs))
        emit("many", behind_a_full_cluster(waiting))


def on_hyperqueue(jobs):
    from hyperqueue import Job, LocalCluster
    from hyperqueue.cluster import WorkerConfig

    def run_all():
        job = Job(default_workdir=folder)
        for _ in range(jobs):
            job.program(["true"])
        check(client.wait_for_jobs([client.submit(job)]))

    with tempfile.TemporaryDirectory() as folder, LocalCluster(worker_config=WorkerConfig(cores=CORES)) as local:
        client = local.client()
        time.sleep(1)  # The worker joins meanwhile, as ours does before `xparl start` returns.
        emit("rate", jobs / timed(run_all))


def on_threads(jobs):
    with ThreadPoolExecutor(CORES) as threads:
        emit("rate", jobs / timed(lambda: list(threads.map(subprocess.check_call, [["true"]] * jobs))))


def on_xargs(jobs):
    command = ["xargs", "-P", str(CORES), "-n", "1", "true"]
    emit("rate", jobs / timed(subprocess.run, command, input=b"x\n" * jobs, check=True))


def on_slurm(jobs, limit_s):
    with tempfile.TemporaryDirectory() as folder:
        nodes = slurm.Slurm(folder, CORES)
        try:
            began, finished = time.monotonic(), 0
            nodes.run("sbatch", f"--array=1-{jobs}", "--output=/dev/null", "--wrap=true")
            while finished < jobs and time.monotonic() - began < limit_s:
                time.sleep(1)
                finished = len(nodes.run("squeue", "--noheader", "--array", "--states=COMPLETED", "-o%i").split())
            check(finished)
            emit("rate", finished / (time.monotonic() - began))
            emit("finished", finished)
        finally:
            nodes.close()


if __name__ == "__main__":
    runs = {"xparl": on_xparl, "brief": on_xparl_briefly, "xargs": on_xargs, "slurm": on_slurm}
    runs |= {"hyperqueue": on_hyperqueue, "spawns": on_threads}
    runs[sys.argv[1]](*map(int, sys.argv[2:]))
