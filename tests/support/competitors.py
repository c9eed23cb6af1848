"""Programs that compete for one core as jobs would for a GPU."""

import os
import signal
import time

import psutil

import remote


def pin():
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})


def compute(cpu_s):
    until = time.thread_time() + cpu_s
    while time.thread_time() < until:
        pass


def is_stopped(pid):
    return psutil.Process(pid).status() == psutil.STATUS_STOPPED


@remote.remote_class(n_gpu=1, wait=False, start_timeout=60)
class Competitor:
    def __init__(self):
        pin()
        self.pid = os.getpid()

    def work(self, cpu_s):
        compute(cpu_s)

    def train(self, until, reports=True):
        """Until that file exists. If nothing is reported, nothing is measured, and so no CPU need be spent."""
        while not os.path.exists(until):
            if reports:
                compute(0.005)
                remote.report_progress()
            else:
                time.sleep(0.005)

    def ignore_sigterm(self):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)

    def echo(self, value):
        return value
