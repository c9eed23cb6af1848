"""Many tiny commands, beside Slurm and `xargs`, and a long queue. Run as `python -m`.

Each gets one job at a time on each core. Times run from the command that submits to the end of the last job.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time

from benchmarks.harness import Row, bound, check, compare, emit, measure, xparl
from remote.access import find_master
from remote.protocol import messages as m
from remote.transport.session import Session
from tests.support import slurm

JOBS = 2000
WAITING = 100_000
SLURM_S = 40
CORES = len(os.sched_getaffinity(0))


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


def on_xparl(jobs, waiting):
    xparl("start", "--host", "127.0.0.1", "--cpu_num", CORES)
    access, _ = find_master.sign_in(find_master.default_address())
    with Session.with_master(access.address, access.token) as master:

        def counts():
            return master.ask(m.GetStatus(0, 0, 0), m.Status).cluster.job_counts

        def until_succeeded(count):
            while (now := counts()).get("succeeded", 0) < count:
                check(not now.get("failed"))
                time.sleep(0.05)

        def behind_a_full_cluster(count):
            blocker = xparl("submit", "--n_cpu", CORES, "--", "sleep", "600").strip()
            figures = {"submit": timed(submit, count)}
            figures["status"] = 1000 * statistics.median(timed(xparl, "status") for _ in range(5))
            check(counts()["queued"] == count)
            xparl("cancel", blocker)
            before = counts()["succeeded"]
            goal = (before // jobs + 1) * jobs
            return figures | {"rate": (goal - before) / timed(until_succeeded, goal)}

        emit("rate", jobs / (timed(submit, jobs) + timed(until_succeeded, jobs)))
        emit("few", behind_a_full_cluster(jobs))
        emit("many", behind_a_full_cluster(waiting))
    xparl("stop")


def on_xargs(jobs):
    command = ["xargs", "-P", str(CORES), "-n", "1", "true"]
    emit("rate", jobs / timed(subprocess.run, command, input=b"x\n" * jobs, check=True))


def on_slurm(jobs, limit_s):
    with tempfile.TemporaryDirectory() as folder:
        cluster = slurm.Slurm(folder, CORES)
        try:
            began, finished = time.monotonic(), 0
            cluster.run("sbatch", f"--array=1-{jobs}", "--output=/dev/null", "--wrap=true")
            while finished < jobs and time.monotonic() - began < limit_s:
                time.sleep(1)
                finished = len(cluster.run("squeue", "--noheader", "--array", "--states=COMPLETED", "-o%i").split())
            check(finished)
            emit("rate", finished / (time.monotonic() - began))
            emit("finished", finished)
        finally:
            cluster.close()


if __name__ == "__main__":
    {"xparl": on_xparl, "xargs": on_xargs, "slurm": on_slurm}[sys.argv[1]](*map(int, sys.argv[2:]))
