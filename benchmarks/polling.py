"""What polling costs where it cannot help: with more busy actors than cores, and with slow calls."""

import os
import statistics
import time
from collections import defaultdict

import psutil

from benchmarks.harness import check, compare, cpu_seconds, emit, measure

MODULE = "benchmarks.polling"
ACTORS = 4 * len(os.sched_getaffinity(0))
ROUNDS = 9
ROUND_S = 0.3
NEVER = "xparl, never polling"


def polling(libraries):
    found = measure(MODULE) if "xparl" in libraries else {}
    return [compare(work, unit, values, 0.9, unit == "us") for work, (unit, values) in found.items()]


class Counter:
    def set_longest_poll(self, seconds):
        from remote.calls import polling

        polling.LONGEST_POLL_S = seconds
        return os.getpid()

    def count(self, end):
        return sum(1 for _ in range(end))

    def count_for(self, seconds):
        end, thousands = time.monotonic() + seconds, 0
        while time.monotonic() < end:
            thousands += self.count(1000) // 1000
        return thousands

    def sleep(self, seconds):
        time.sleep(seconds)


def rate(step):
    began, steps = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - began) < ROUND_S:
        step()
        steps += 1
    return steps / elapsed


def one_round(remote, actors, processes):
    """Yield each row's name, unit and value."""
    lone, *busy = actors

    def lockstep():
        check(remote.gather([remote.call(actor.count, 3000) for actor in busy]) == [3000] * ACTORS)

    yield f"{ACTORS} busy actors in lockstep, with calls of about 0.1 ms", "calls/s", ACTORS * rate(lockstep)

    counting = [remote.call(actor.count_for, ROUND_S) for actor in busy]
    yield f"Blocking small calls beside {ACTORS} busy actors", "calls/s", rate(lambda: check(lone.count(1) == 1))
    yield "The work of those busy actors meanwhile", "loops/s", sum(remote.gather(counting)) / ROUND_S

    before = cpu_seconds(processes)
    calls = rate(lambda: lone.sleep(0.01))
    yield "Calls that sleep for 10 ms", "calls/s", calls
    yield "The CPU time of such a call, on both sides", "us", 1e6 * (cpu_seconds(processes) - before) / calls / ROUND_S


def main():
    """The two settings take turns in the same processes."""
    import remote
    from remote.calls.polling import LONGEST_POLL_S

    samples = defaultdict(lambda: defaultdict(list))
    with remote.connect():
        actors = [remote.remote_class(n_cpu=0)(Counter)() for _ in range(ACTORS + 1)]
        for _ in range(ROUNDS):
            for name, seconds in (("xparl", LONGEST_POLL_S), (NEVER, 0)):
                pids = [each.set_longest_poll(seconds) for each in (Counter(), *actors)]
                for work, unit, value in one_round(remote, actors, [psutil.Process(pid) for pid in pids[:2]]):
                    samples[work, unit][name].append(value)
    for (work, unit), found in samples.items():
        emit(work, (unit, {name: statistics.median(values) for name, values in found.items()}))


if __name__ == "__main__":
    main()
