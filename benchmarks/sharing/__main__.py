"""Pairs of torch models on one GPU: each alone, unmanaged, under fixed duty cycles, and as a high and a low job."""

import argparse
import os
import random
import signal
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

import remote
from benchmarks import report
from benchmarks.harness import Row, bound
from benchmarks.sharing import figures, jobs

DUTIES = 0.2, 0.5, 0.75
DUTY_PERIOD_S = 0.5
TRIAL_S, THROTTLED_S = 6, 50
IDLE_PER_BUSY = 2
"""How long a job that waits on its data, or on requests, is idle for each second of work."""


class Pair(NamedTuple):
    title: str
    high: object
    low: object
    waits: bool = False
    serves: bool = False


PAIRS = {
    "fills": Pair("ResNet that fills the GPU", jobs.resnet, jobs.transformer),
    "waits": Pair("Transformer that waits on its data", jobs.transformer, jobs.resnet, waits=True),
    "serves": Pair("Transformer that serves requests", jobs.transformer, jobs.resnet, serves=True),
}


class Trials:
    def __init__(self, pair, core):
        self.pair, self.core, self.idle_s = pair, core, 0.0

    def start(self, high, **options):
        model, trains = (self.pair.high, not self.pair.serves) if high else (self.pair.low, True)
        return remote.remote_class(**options)(jobs.Job)(model, self.core, trains)

    def drive(self, high, until):
        """Have the high job work until then, and give its steps."""
        if not self.pair.serves:
            return high.train(until, self.idle_s)
        requests, chance = [], random.Random(0)
        while (began := time.monotonic()) < until:
            high.answer()
            requests.append((began, time.monotonic()))
            time.sleep(chance.uniform(0, 2 * self.idle_s))
        return requests

    def alone(self, high):
        return self.drive(high, time.monotonic() + TRIAL_S)

    def at_duty(self, high, low, duty):
        """Both jobs' pace while we stop and continue the low one ourselves."""
        pid, since = low.pid, time.monotonic()
        until = since + TRIAL_S
        low_steps = remote.call(low.train, until)
        with ThreadPoolExecutor(1) as thread:
            high_steps = thread.submit(self.drive, high, until)
            while duty < 1 and time.monotonic() < until:
                time.sleep(DUTY_PERIOD_S * duty)
                os.kill(pid, signal.SIGSTOP)
                try:
                    time.sleep(DUTY_PERIOD_S * (1 - duty))
                finally:
                    os.kill(pid, signal.SIGCONT)
        return figures.pace(high_steps.result(), since, until), figures.pace(low_steps.get(), since, until)

    def unmanaged(self):
        """Gives each job's pace alone, the high job's idle share, and both speeds at each duty cycle."""
        high, low = self.start(True, n_gpu=0.5), self.start(False, n_gpu=0.5)
        busy_s = 1 / figures.pace(self.drive(high, time.monotonic() + 2))
        self.idle_s = IDLE_PER_BUSY * busy_s if self.pair.waits or self.pair.serves else 0.0
        low_alone = figures.pace(low.train(time.monotonic() + TRIAL_S))
        before = self.alone(high)
        paces = [self.at_duty(high, low, duty) for duty in (*DUTIES, 1)]
        high_alone = statistics.mean(map(figures.pace, (before, self.alone(high))))
        idle = 1 - figures.busy_share(before) if self.pair.serves else self.idle_s * high_alone
        remote.destroy(high)
        remote.destroy(low)
        return low_alone, idle, [(one / high_alone, other / low_alone) for one, other in paces]

    def throttled(self):
        """Gives the high job's speed, the low job's pace, and the time to settle."""
        high = self.start(True, n_gpu=1, priority="high")
        before = figures.pace(self.alone(high))
        low = self.start(False, n_gpu=1, priority="low")
        since = time.monotonic()
        until = since + THROTTLED_S
        low_call = remote.call(low.train, until)
        high_steps, low_steps = self.drive(high, until), low_call.get()
        remote.destroy(low)
        alone = statistics.mean((before, figures.pace(self.alone(high))))
        remote.destroy(high)
        return (
            figures.pace(high_steps) / alone,
            figures.pace(low_steps, since + figures.WINDOW_S, until),
            figures.settling_s(high_steps, alone, low_steps, since, until),
        )


def measure(pair, core):
    trials = Trials(pair, core)
    low_alone, idle, points = trials.unmanaged()
    high, low_pace, settling_s = trials.throttled()
    low, best = 100 * low_pace / low_alone, 100 * figures.best_fixed(points)
    unmanaged = [100 * speed for speed in points[-1]]
    lows = {
        "xparl": low,
        "Exclusive": 0,
        "Unmanaged": unmanaged[1],
        "Best fixed duty": best,
        "High job idle": 100 * idle,
    }
    return [
        bound(f"{pair.title}: high", "% of alone", 100 * high, at_least=95, Exclusive=100, Unmanaged=unmanaged[0]),
        Row(f"{pair.title}: low", "% of alone", lows, low / best, "0.8x", low >= 0.8 * best),
        bound(f"{pair.title}: settled after", "s", settling_s, at_most=10),
    ]


def fake_the_gpu(folder):
    """Gives the core that the jobs are to share. All else keeps off it."""
    from tests.support.gpus import FakeGpu, Gpus

    *others, core = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, others or {core})
    os.environ.update(Gpus(Path(folder, "gpus"), [FakeGpu()]).env)
    return core


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.sharing", description=__doc__)
    parser.add_argument("pairs", nargs="*", metavar="PAIR", help=f"any of: {', '.join(PAIRS)} (default: all)")
    parser.add_argument("--core", action="store_true", help="share one CPU core in place of a GPU")
    args = parser.parse_args()
    if unknown := set(args.pairs) - set(PAIRS):
        parser.error(f"no such pair: {', '.join(unknown)}")
    if not (args.core or torch.cuda.is_available()):
        parser.error("torch finds no GPU. With --core, the jobs share one CPU core instead")
    print(
        f"{'One core' if args.core else torch.cuda.get_device_name(0)}, torch {torch.__version__}; {report.hardware()}"
    )
    with tempfile.TemporaryDirectory() as folder:
        core = fake_the_gpu(folder) if args.core else None
        with remote.connect(cpu_num=1, gpu_num=1):
            rows = [row for name in args.pairs or PAIRS for row in measure(PAIRS[name], core)]
    print(f"\n{report.table(rows)}")
    return any(row.ok is False for row in rows)


if __name__ == "__main__":
    sys.exit(main())
