"""Waiting on a condition with a deadline."""

import time

import psutil


def until(condition, what="the condition", timeout=30):
    """Gives the condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {timeout} s for {what}"
        time.sleep(0.02)
    return value


def is_running(process):
    """`process` is a psutil.Process, which is not fooled by a reused pid."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def until_gone(processes, timeout=30):
    until(lambda: not any(map(is_running, processes)), f"the end of {processes}", timeout)
