"""Timing, and running each measurement in a fresh process."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

ROUNDS = 5
ROUND_S = 0.4
MIB = 1 << 20


class Row(NamedTuple):
    """`ratio` is ours over the best peer's, turned so that more is better. `ok` is None where there is no target."""

    work: str
    unit: str
    values: dict
    ratio: float | None = None
    target: str = ""
    ok: bool | None = None


def compare(work, unit, values, at_least=None, less_is_better=False, ours="xparl", peers=None):
    others = [value for name, value in values.items() if (name in peers if peers else name != ours)]
    if ours not in values or not others:
        return Row(work, unit, values)
    ratio = min(others) / values[ours] if less_is_better else values[ours] / max(others)
    return Row(work, unit, values, ratio, f"{at_least:g}x" if at_least else "", ratio >= at_least if at_least else None)


def bound(work, unit, value, at_most=None, at_least=None, **peers):
    ok = value <= at_most if at_most is not None else value >= at_least
    target = f"<= {at_most:g}" if at_most is not None else f">= {at_least:g}"
    return Row(work, unit, {"xparl": value, **peers}, None, target, ok)


def check(condition):
    if not condition:
        raise AssertionError("a wrong answer")


async def rate(step, per_step=1, rounds=ROUNDS):
    """The median over several rounds, after one to warm up, of `per_step` times the steps in a second."""
    rates, number = [], 0
    for _ in range(rounds + 1):
        began, first = time.perf_counter(), number
        while (elapsed := time.perf_counter() - began) < ROUND_S:
            number += 1
            await step(number)
        rates.append((number - first) * per_step / elapsed)
    return statistics.median(rates[1:])


def emit(name, value):
    """From a measuring process to `measure`."""
    with open(os.environ["BENCHMARK_RESULTS"], "a") as file:
        print(json.dumps([name, value]), file=file)


def measure(module, *args, env=()):
    """Run `python -m module args`, and give what it emitted."""
    with tempfile.NamedTemporaryFile("r") as results:
        env = {**os.environ, **dict(env), "BENCHMARK_RESULTS": results.name, "BENCHMARK_BEGAN": str(time.monotonic())}
        command = [sys.executable, "-m", module, *map(str, args)]
        with tempfile.TemporaryFile("w+") as output:
            code = subprocess.run(command, env=env, stdout=output, stderr=output, timeout=900).returncode
            _end_leftovers()
            if code:
                output.seek(0)
                raise RuntimeError(f"{module} {args} failed:\n{output.read()[-3000:]}")
        return dict(json.loads(line) for line in results)


def _end_leftovers():
    """We are the first process of our own namespace, so whatever a peer left running is our child."""
    for process in psutil.Process().children(recursive=True):
        process.kill()
    psutil.wait_procs(psutil.Process().children(), timeout=5)


def xparl(*args):
    command = [sys.executable, "-m", "remote", *map(str, args)]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def cpu_seconds(processes):
    """From the scheduler's own count, which is finer than the clock's ticks."""
    stats = (path for process in processes for path in Path(f"/proc/{process.pid}/task").glob("*/schedstat"))
    return sum(int(path.read_text().split()[0]) for path in stats) / 1e9


def everyone():
    """Every live process of this measurement."""
    return [p for p in psutil.process_iter() if p.pid != 1 and p.status() != psutil.STATUS_ZOMBIE]


def pss_mib(processes):
    return sum(process.memory_full_info().pss for process in processes) / MIB
