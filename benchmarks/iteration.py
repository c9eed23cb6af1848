"""`remote.iterate`: the cost of a round beside Ray and Dask, and how time and memory grow with the data."""

import itertools
import re
import statistics
import sys
import tempfile
import time
from operator import add
from pathlib import Path

import numpy as np

from benchmarks.harness import MIB, ROUND_S, ROUNDS, bound, check, compare, emit, measure

MODULE = "benchmarks.iteration"
SHARDS = 4
WIDTH = 16
SIZES_MIB = 64, 640
FORMS = ("array", "strided array", "memory-mapped array", "slice of an Arrow table", "list of arrays")


def iteration(libraries):
    ways = [way for way in WAYS if way.split()[0] in libraries]
    turns = [{way: measure(MODULE, "rounds", way)["round"] for way in ways} for _ in range(2)]
    costs = {way: statistics.mean(turn[way] for turn in turns) for way in ways}
    rows = [compare(f"A round over {SHARDS} shards of 1,000 rows", "ms", costs, 3, less_is_better=True)]
    if "xparl" in libraries:
        for source, (small, large) in measure(MODULE, "growth").items():
            work = f"Ten rounds over {SIZES_MIB[1]} MiB ({large:.2f} s) against {SIZES_MIB[0]} MiB, from {source}"
            rows.append(bound(work, "times", large / small, at_most=10))
        for form in FORMS:
            work = f"Rise in the client's peak memory, for a {SIZES_MIB[1]} MiB {form}"
            rows.append(bound(work, "% of data", measure(MODULE, "memory", form)["rise"], at_most=25))
    return rows


class Shard:
    def __init__(self, part):
        self.part = part

    def step(self, weights):
        return (self.part @ weights).sum()


class TableShard(Shard):
    def step(self, weights):
        return sum(column.to_numpy().sum() * weight for column, weight in zip(self.part.columns, weights, strict=True))


def ones(mib):
    return np.ones((mib * MIB // (8 * WIDTH), WIDTH))


def table_of(array):
    import pyarrow

    return pyarrow.table({str(number): column for number, column in enumerate(array.T)})


# A round's cost. Each way calls `update(weights, total)` until it says that it is done.


def with_xparl(data, weights, update):
    import remote

    with remote.connect():  # booking no CPU gives each shard a process, as it has under Ray
        remote.iterate(Shard, data, weights, combine=add, update=update, shards=SHARDS, max_rounds=10**9, n_cpu=0)


def with_ray(data, weights, update):
    import ray

    ray.init()
    actors, done = [ray.remote(Shard).remote(part) for part in np.array_split(data, SHARDS)], False
    while not done:  # a small value is quicker passed as it is than through ray.put
        weights, done = update(weights, sum(ray.get([actor.step.remote(weights) for actor in actors])))
    ray.shutdown()


def with_dask_actors(data, weights, update):
    from distributed import Client

    with Client() as client:
        made = [client.submit(Shard, part, actor=True, pure=False) for part in np.array_split(data, SHARDS)]
        actors, done = client.gather(made), False
        while not done:
            futures = [actor.step(weights) for actor in actors]
            weights, done = update(weights, sum(future.result() for future in futures))


def with_dask_tasks(data, weights, update):
    from distributed import Client

    with Client() as client:
        shards, done = client.scatter([Shard(part) for part in np.array_split(data, SHARDS)], hash=False), False
        while not done:
            futures = client.map(Shard.step, shards, weights=weights, pure=False)
            weights, done = update(weights, sum(client.gather(futures)))


WAYS = {"xparl": with_xparl, "Ray": with_ray, "Dask actors": with_dask_actors, "Dask tasks": with_dask_tasks}


def rounds(way):
    data, marks = np.ones((SHARDS * 1000, WIDTH)), []

    def update(weights, total):
        check(total == data.size * weights[0])
        if not marks or time.perf_counter() - marks[-1][0] > ROUND_S:
            marks.append((time.perf_counter(), weights[0]))
        return weights + 1, len(marks) > ROUNDS + 1

    WAYS[way](data, np.ones(WIDTH), update)
    costs = [(end - start) / (last - first) for (start, first), (end, last) in itertools.pairwise(marks[1:])]
    emit("round", 1000 * statistics.median(costs))


def run(shard, data, size, max_rounds):
    import remote

    def update(weights, total):
        check(total == size * weights[0])
        return weights + 1, False

    began = time.perf_counter()
    remote.iterate(shard, data, np.ones(WIDTH), combine=add, update=update, shards=SHARDS, max_rounds=max_rounds)
    return time.perf_counter() - began


def growth():
    """Of the whole call: starting the actors, loading, the rounds, and ending the actors."""
    import pyarrow.parquet

    import remote

    seconds = {"an array": [], "a Parquet file": []}
    with remote.connect(), tempfile.NamedTemporaryFile() as file:
        for data in map(ones, SIZES_MIB):
            pyarrow.parquet.write_table(table_of(data), file.name)
            for times, way in zip(seconds.values(), [(Shard, data), (TableShard, file.name)], strict=True):
                times.append(statistics.median(run(*way, data.size, 10) for _ in range(3)))
    for source, times in seconds.items():
        emit(source, times)


def memory(form):
    import remote

    def peak_bytes():
        return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024

    data, shard = ones(SIZES_MIB[1]), Shard
    size = data.size
    with remote.connect(), tempfile.TemporaryFile() as file:
        if form == "strided array":
            data = np.repeat(data, 2, axis=1)[:, ::2]
        elif form == "memory-mapped array":
            data = np.memmap(file, data.dtype, "w+", shape=data.shape)
            data[:] = 1
        elif form == "slice of an Arrow table":
            data, shard, size = table_of(data)[1:], TableShard, size - WIDTH
        elif form == "list of arrays":
            data = np.split(data, 1024)
        Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from what is resident now
        before = peak_bytes()
        run(shard, data, size, 1)
        emit("rise", 100 * (peak_bytes() - before) / (8 * size))


if __name__ == "__main__":
    {"rounds": rounds, "growth": growth, "memory": memory}[sys.argv[1]](*sys.argv[2:])
