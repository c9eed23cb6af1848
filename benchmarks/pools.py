"""`Pool.map` and `Executor.map` over tiny items, beside Ray's `ActorPool` and `ProcessPoolExecutor`."""

import os
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor

from benchmarks.harness import check, compare, emit, measure

MODULE = "benchmarks.pools"
ITEMS = 10_000
WORKERS = len(os.sched_getaffinity(0))
"""`ProcessPoolExecutor`'s default."""
CHUNK_SIZES = 100, 500, 2500
STANDARD, TUNED = "ProcessPoolExecutor", "ProcessPoolExecutor, best chunksize"
SLOW_S = 0.25


def pools(libraries):
    rates = {}
    for library in ["standard", *(name for name in libraries if name in WAYS)]:
        rates |= measure(MODULE, library)
    peers = {name: rates[name] for name in ("Ray", STANDARD, TUNED) if name in rates}
    rows = []
    for way in ("Pool.map", "Executor.map") if "xparl" in libraries else ():
        values = {"xparl": rates[way], **peers}
        rows.append(compare(f"{way} over {ITEMS:,} tiny items", "items/s", values, 5, peers=("Ray", STANDARD)))
    if rows:
        values = {"xparl": rates["Pool.map"], TUNED: rates[TUNED]}
        rows.append(compare("Pool.map, over the best chunksize", "items/s", values, 0.5))
        values = {"xparl": rates["Executor.submit"], STANDARD: rates["submit"]}
        rows.append(compare(f"Executor.submit of {ITEMS:,} tiny calls", "calls/s", values, 4))
        values = {"xparl": rates["uneven"], STANDARD: rates["uneven standard"], TUNED: rates["uneven tuned"]}
        work = f"Executor.map with {2 * WORKERS} adjacent items of {SLOW_S} s among them"
        rows.append(compare(work, "s", values, less_is_better=True))
    return rows


def square(number):
    return number * number


def uneven(number):
    if 0 <= number - ITEMS // 2 < 2 * WORKERS:
        time.sleep(SLOW_S)
    return number * number


class Squarer:
    def square(self, number):
        return number * number


def seconds(run, rounds=3):
    """The median, after one round to warm up."""
    expected, times = [square(number) for number in range(ITEMS)], []
    for _ in range(rounds + 1):
        began = time.perf_counter()
        results = list(run(range(ITEMS)))
        times.append(time.perf_counter() - began)
        check(results == expected)
    return statistics.median(times[1:])


def submit_each(executor):
    return lambda items: [future.result() for future in [executor.submit(square, item) for item in items]]


def standard():
    with ProcessPoolExecutor(WORKERS) as executor:

        def time_of(function, size):
            return seconds(lambda items: executor.map(function, items, chunksize=size))

        best_s, best = min((time_of(square, size), size) for size in CHUNK_SIZES)
        emit(STANDARD, ITEMS / time_of(square, 1))
        emit(TUNED, ITEMS / best_s)
        emit("submit", ITEMS / seconds(submit_each(executor)))
        emit("uneven standard", time_of(uneven, 1))
        emit("uneven tuned", time_of(uneven, best))


def xparl():
    import remote
    from benchmarks import pools  # so that the functions travel by name, as the standard executor's do

    with remote.connect():
        with remote.Pool(Squarer, WORKERS) as pool:
            emit("Pool.map", ITEMS / seconds(lambda items: pool.map("square", items), rounds=9))
        with remote.Executor(WORKERS) as executor:
            emit("Executor.map", ITEMS / seconds(lambda items: executor.map(square, items), rounds=9))
            emit("Executor.submit", ITEMS / seconds(pools.submit_each(executor)))
            emit("uneven", seconds(lambda items: executor.map(uneven, items)))


def ray():
    import ray
    from ray.util import ActorPool

    ray.init()
    pool = ActorPool([ray.remote(Squarer).remote() for _ in range(WORKERS)])
    emit("Ray", ITEMS / seconds(lambda items: pool.map(lambda actor, item: actor.square.remote(item), items), rounds=1))
    ray.shutdown()


WAYS = {"standard": standard, "xparl": xparl, "Ray": ray}

if __name__ == "__main__":
    WAYS[sys.argv[1]]()
