"""The rows on one machine, beside Ray, its Compiled Graph, Monarch, xoscar and Dask."""

import statistics
from collections import defaultdict

from benchmarks.harness import Row, compare, measure
from benchmarks.libraries import LIBRARIES

WORKLOADS = "benchmarks.workloads"

# The name in `workloads`, what it is, its unit, and the least ratio over the best peer.
CORE = (
    ("calls", "Blocking small calls", "calls/s", 3),
    ("pipelined", "1,000 pipelined calls to one actor", "calls/s", 20),
    ("lockstep", "Four actors in lockstep, 84x84x4 frames", "frames/s", 4),
    ("argument_1", "1 MiB array as argument", "GB/s", 5),
    ("result_1", "1 MiB array as result", "GB/s", 5),
    ("argument_100", "100 MiB array as argument", "GB/s", 3),
    ("result_100", "100 MiB array as result", "GB/s", 1.2),
    ("lives", "Create, call once and destroy", "actors/s", 50),
)
FOOTPRINT = (
    ("startup", "From nothing to the first result", "s", 2),
    ("memory", "Memory (PSS) with five idle actors", "MiB", 1.4),
)
ARRAYS = (
    ("modify_1", "1 MiB argument that the actor modifies", "GB/s", None),
    ("modify_100", "100 MiB argument that the actor modifies", "GB/s", None),
    ("keep_1", "1 MiB arguments that the actor keeps", "GB/s", None),
)
REAL_WORK = (
    ("stepping", "CartPole, 4 actors stepped by the driver's policy", "steps/s", None),
    ("rollouts", "CartPole, 4 actors running 64-step rollouts", "steps/s", None),
)


def _values(rows, libraries, repeats=1):
    """Libraries take turns, so that a slow spell of the machine does not fall on one alone."""
    samples = defaultdict(lambda: defaultdict(list))
    for _ in range(repeats):
        for library in libraries:
            # A Dask actor has no process of its own to create.
            names = [row[0] for row in rows if (row[0], library) != ("lives", "Dask")]
            names = [name for name in names if name in (LIBRARIES[library].only or names)]
            for name, value in measure(WORKLOADS, library, *names).items() if names else ():
                samples[name][library].append(value)
    return {name: {key: statistics.median(values) for key, values in found.items()} for name, found in samples.items()}


def _rows(rows, values):
    return [compare(work, unit, values[name], least, unit in ("s", "ms", "MiB")) for name, work, unit, least in rows]


def core(libraries):
    forks = Row("Fork, answer once and exit", "processes/s", {"plain Python": measure("benchmarks.forks")["lives"]})
    floors = measure("benchmarks.floors").items()
    echoes = [Row(f"A pickled echo {way}", "calls/s", {"plain Python": rate}) for way, rate in floors]
    return [*_rows(CORE, _values(CORE, libraries)), *echoes, forks]


def footprint(libraries):
    return [row for one in FOOTPRINT for row in _rows([one], _values([one], libraries, repeats=3))]


def arrays(libraries):
    return _rows(ARRAYS, _values(ARRAYS, libraries))


def broadcast(libraries):
    rows = [("broadcast", "Broadcast of 100 MiB to 8 actors", "ms", 1.2)]
    return _rows(rows, _values(rows, [name for name in libraries if name in ("xparl", "Ray")]))


def real_work(libraries):
    values = _values(REAL_WORK, [name for name in libraries if name in ("xparl", "Ray")])
    return _rows(REAL_WORK, values)
