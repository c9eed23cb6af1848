"""Futures as arguments and shared values, beside Ray's objects and Dask's futures."""

import contextlib
import os
import statistics
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from benchmarks.harness import MIB, Row, bound, check, compare, emit, everyone, measure, pss_mib, xparl
from benchmarks.libraries import two_ray_nodes

MODULE = "benchmarks.values"
CHAIN, LEAVES, LEAF_MIB, READERS, SHARED_MIB, PENDING = 1000, 64, 8, 200, 500, 100_000


def values(libraries):
    def results(work, *args):
        return {library: measure(MODULE, library, work, *args) for library in libraries if library in LIBRARIES}

    def row(work, unit, found, name, at_least=None):
        return compare(work, unit, {library: each[name] for library, each in found.items()}, at_least, True)

    chains, trees, shared, pending = results("chain"), results("tree", "two"), results("shared"), results("pending")
    tree_title = f"A tree reduction of {LEAVES} arrays of {LEAF_MIB} MiB, on two workers"
    rows = [
        row(f"A chain of {CHAIN:,} dependent functions", "s", chains, "s", 4),
        row(tree_title, "s", trees, "s", 1.5),
    ]
    if "xparl" in libraries:
        trees["xparl"] = measure(MODULE, "xparl", "tree", "two", env={"XPARL_TRANSPORT": "tcp"})
        rows.append(row("The same, with xparl's workers as if on two hosts, encrypted", "s", trees, "s"))
    rows.append(row(f"{READERS} functions that read one shared {SHARED_MIB} MiB array", "s", shared, "s", 1))
    copies = {library: found["copies"] for library, found in shared.items()}
    is_few = copies["xparl"] <= 1.2 if "xparl" in copies else None
    rows.append(Row("Copies of that array in the worker's memory", "copies", copies, None, "<= 1.2", is_few))
    rows.append(row(f"Memory for {PENDING:,} pending futures", "MiB", pending, "mib", 2))
    if "xparl" in libraries:
        growth = measure(MODULE, "xparl", "growth")["times"]
        rows.append(bound(f"The time for {PENDING:,} pending futures, against a tenth of them", "times", growth, 12))
    return rows


def add(first, second):
    return first + second


def leaf(number):
    return np.full(LEAF_MIB * MIB // 8, float(number))


def total(array, _=None):
    return array.sum()


def after(gate, number):
    while not os.path.exists(gate):
        time.sleep(0.01)
    return number


def median_s(run, rounds=3):
    """After one round to warm up."""
    times = []
    for _ in range(rounds + 1):
        began = time.perf_counter()
        run()
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:])


def chain(library):
    def run():
        last = 0
        for _ in range(CHAIN):
            last = step(last, 1)
        check(library.gather([last]) == [CHAIN])

    step = library.remote(add)
    emit("s", median_s(run))


def tree(library):
    def run():
        level = [make(number) for number in range(LEAVES)]
        while len(level) > 1:
            level = [join(*level[start : start + 2]) for start in range(0, len(level), 2)]
        check((library.gather(level)[0] == sum(range(LEAVES))).all())

    make, join = library.remote(leaf), library.remote(add)
    emit("s", median_s(run))


def shared(library):
    """The time includes sharing the array. The memory is watched in a round of its own, since that takes time."""

    def run():
        value = library.put(array)
        check(library.gather([read(value, number) for number in range(READERS)]) == [len(array)] * READERS)

    def watch():
        while not done.wait(0.2):
            peaks.append(worker_memory_mib())

    read, array = library.remote(total), np.ones(SHARED_MIB * MIB // 8)
    library.gather([read(np.ones(1), number) for number in range(READERS)])
    peaks, done, watcher = [worker_memory_mib()], threading.Event(), threading.Thread(target=watch)
    watcher.start()
    run()
    done.set()
    watcher.join()
    emit("copies", (max(peaks) - peaks[0]) / SHARED_MIB)
    began = time.perf_counter()
    run()
    emit("s", time.perf_counter() - began)


def worker_memory_mib():
    """The machine's shared memory, mapped or not, and the private memory of every process but the client."""

    def field(path, name):
        with contextlib.suppress(OSError):
            return sum(int(line.split()[1]) for line in Path(path).read_text().splitlines() if line.startswith(name))
        return 0

    others = (process.pid for process in everyone() if process.pid != os.getpid())
    return (field("/proc/meminfo", "Shmem:") + sum(field(f"/proc/{pid}/status", "RssAnon:") for pid in others)) / 1024


def pending(library):
    """The growth of all the processes together. The calls never finish, so the measurement ends by exiting."""
    wait = library.remote(after)
    library.gather([wait("/", number) for number in range(100)])
    before = pss_mib(everyone())
    futures = [wait("/no such file", number) for number in range(PENDING)]
    library.settle()
    emit("mib", pss_mib(everyone()) - before)
    check(len(futures) == PENDING)
    os._exit(0)


def growth(library):
    def run(count):
        gate.unlink(missing_ok=True)
        futures = [wait(str(gate), number) for number in range(count)]
        gate.touch()
        check(library.gather(futures) == list(range(count)))

    wait, gate = library.remote(after), Path.home() / "gate"
    emit("times", median_s(lambda: run(PENDING)) / median_s(lambda: run(PENDING // 10)))


@contextlib.contextmanager
def with_xparl(two_workers):
    import remote

    if two_workers:
        xparl("start", "--host", "127.0.0.1", "--port", 6006, "--cpu_num", 1, "--no_monitor")
        xparl("connect", "--address", "127.0.0.1:6006", "--cpu_num", 1)
    with remote.connect():
        yield SimpleNamespace(remote=remote.remote_function, gather=remote.gather, put=remote.put, settle=bool)
    if two_workers:
        xparl("stop")


@contextlib.contextmanager
def with_ray(two_workers):
    import ray

    cluster = two_ray_nodes(head_cpus=1)[0] if two_workers else ray.init()
    yield SimpleNamespace(
        remote=lambda function: ray.remote(function).remote, gather=ray.get, put=ray.put, settle=lambda: time.sleep(2)
    )
    ray.shutdown()
    if two_workers:
        cluster.shutdown()


@contextlib.contextmanager
def with_dask(two_workers):
    from distributed import Client

    def settle():
        while len(client.cluster.scheduler.tasks) < PENDING:
            time.sleep(0.1)

    with Client(**{"n_workers": 2, "threads_per_worker": 1} if two_workers else {}) as client:
        yield SimpleNamespace(
            remote=lambda function: lambda *args: client.submit(function, *args, pure=False),
            gather=client.gather,
            put=lambda value: client.scatter(value, hash=False),
            settle=settle,
        )


LIBRARIES = {"xparl": with_xparl, "Ray": with_ray, "Dask": with_dask}
WORKS = {work.__name__: work for work in (chain, tree, shared, pending, growth)}

if __name__ == "__main__":
    with LIBRARIES[sys.argv[1]]("two" in sys.argv[3:]) as started:
        WORKS[sys.argv[2]](started)
