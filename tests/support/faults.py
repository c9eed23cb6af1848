"""Ways to mistreat processes, and to look at what a cluster makes of it."""

import contextlib

import psutil

from tests.support.machine import Machine
from tests.support.waiting import until, until_gone

TIMEOUT_S = 3
QUICK = ("--worker_timeout", TIMEOUT_S, "--client_timeout", TIMEOUT_S)
PAST_EVERY_TIMEOUT_S = TIMEOUT_S + 4
"""A link is given one second more than a worker, and its break is reported after two more."""


@contextlib.contextmanager
def running(folder, *flags, env=()):
    """A machine on which `xparl start` has run, for tests to share."""
    with contextlib.closing(Machine(folder, env)) as machine:
        machine.start(*flags)
        yield machine


def signal_all(processes, action):
    """`action` is a method of psutil.Process."""
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            action(process)


def kill(*processes):
    signal_all(processes, psutil.Process.kill)
    until_gone(processes)


@contextlib.contextmanager
def frozen(*processes):
    signal_all(processes, psutil.Process.suspend)
    try:
        yield
    finally:
        signal_all(processes, psutil.Process.resume)


def until_workers(machine, count):
    """Wait until the cluster has just that many workers, all in touch. Gives them."""

    def settled():
        workers = machine.status()["workers"]
        return len(workers) == count and not any("away" in worker["reason"] for worker in workers) and [workers]

    return until(settled, f"{count} worker(s)")[0]


def job_of(machine, job):
    return next(each for each in machine.status()["jobs"] if each["id"] == job)
