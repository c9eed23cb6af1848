"""One chaos run, and the checks after it."""

import contextlib
import subprocess
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from tests.chaos.faulty_cluster import Havoc, is_forked
from tests.chaos.workload import HANG_S
from tests.support.faults import until_workers
from tests.support.hosts import Network
from tests.support.waiting import until

_PERIOD_S = 0.9
_COMPLAINTS = ("wrong", "crashed", "hung")


@dataclass
class Summary:
    seed: int
    seconds: float = 0.0
    faults: Counter = field(default_factory=Counter)
    outcomes: Counter = field(default_factory=Counter)
    lives: int = 0
    problems: list = field(default_factory=list)

    def __str__(self):
        def listed(counter):
            return ", ".join(f"{count} {kind}" for kind, count in sorted(counter.items()))

        verdict = "No wrong result, no call run twice or out of order, no hang, and nothing left behind."
        return "\n".join(
            [
                f"Seed {self.seed}: {self.faults.total()} faults in {self.seconds:.0f} s: {listed(self.faults)}",
                f"Calls to {self.lives} actor processes: {listed(self.outcomes)}",
                *([f"PROBLEM: {problem}" for problem in self.problems] or [verdict]),
            ]
        )


def run(folder, seed, faults):
    summary, began = Summary(seed), time.monotonic()

    @contextlib.contextmanager
    def noted():
        try:
            yield
        except (AssertionError, subprocess.TimeoutExpired) as failure:
            summary.problems.append(str(failure))

    with noted(), Network(folder) as network:
        havoc = Havoc(network, seed)
        until(lambda: havoc.is_whole() and any(folder.glob("*/ledger")), "the first call", timeout=60)
        while summary.faults.total() < faults:
            due = time.monotonic() + _PERIOD_S
            havoc.tend()
            if fault := havoc.strike():
                summary.faults[" ".join(fault)] += 1
                time.sleep(max(due - time.monotonic(), 0))
        with noted():
            _calm_down(havoc)
        with noted():
            _stop(havoc)
    _audit(folder, summary)
    summary.seconds = time.monotonic() - began
    return summary


def _calm_down(havoc):
    until(havoc.is_whole, "the daemons to run again", timeout=60)
    until_workers(havoc.head, len(havoc.nodes))
    for laptop in havoc.laptops:
        laptop.write("enough", "")
    for laptop, client in havoc.clients.items():
        assert client.wait(HANG_S + 30) == 0, f"the client on {laptop.name} exited with {client.returncode}"
    havoc.head.until_all_free()
    for node in havoc.nodes:
        _until_none(f"processes of jobs on {node.name}", lambda node=node: _job_processes(node))
        _until_none(f"sockets of jobs on {node.name}", lambda node=node: list(node.path("/tmp").glob("xparl*/*")))


def _job_processes(node):
    (worker,) = node.daemons("worker")
    templates = [child for child in worker.children() if child in node.processes() and is_forked(child)]
    return [process for process in node.processes() if process != worker and process not in templates]


def _stop(havoc):
    """Only the homes may keep files: logs, bundles and jobs' folders are meant to stay there."""
    havoc.head.xparl("stop")
    for host in havoc.network.hosts:
        _until_none(f"processes on {host.name}", host.processes)
        left = [*host.path("/tmp").glob("*xparl-*"), *host.path("/dev/shm").iterdir()]
        assert not left, f"files are left on {host.name}: {left}"


def _until_none(what, find):
    with contextlib.suppress(AssertionError):
        until(lambda: not find())
    assert not (left := find()), f"{what} are left: {left}"


def _audit(folder, summary):
    """Compare what the actors did with what the clients were told."""

    def lines(pattern):
        return [line.split() for path in folder.glob(pattern) for line in path.read_text().splitlines()]

    runs, lives = Counter(), defaultdict(list)
    for life, call in lines("*/ledger"):
        runs[call] += 1
        lives[life].append(int(call.rpartition("/")[2]))
    summary.lives = len(lives)
    summary.problems += [f"call {call} ran {count} times" for call, count in runs.items() if count > 1]
    summary.problems += [f"calls ran out of order: {order}" for order in lives.values() if order != sorted(order)]
    for outcome, subject in lines("*/project/*.journal"):
        summary.outcomes[outcome] += 1
        if outcome in _COMPLAINTS or (outcome == "answered" and not runs[subject]):
            summary.problems.append(f"{subject}: {outcome}, after {runs[subject]} run(s)")
    for path in [*folder.glob("*/project/*.output"), *folder.glob("*/home/hosts/*/*/logs/*")]:
        if "Traceback" in path.read_text(errors="replace"):
            summary.problems.append(f"there is a traceback in {path}")
