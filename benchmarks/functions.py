"""Remote functions beside Ray's tasks and Dask's futures: many tiny ones, and one at a time."""

import statistics
import sys
import time

from benchmarks.harness import check, compare, emit, measure

MODULE = "benchmarks.functions"
CALLS = 10_000
CALLS_IN_TURN = 500


def functions(libraries):
    rates = {library: measure(MODULE, library) for library in libraries if library in LIBRARIES}

    def row(work, name, at_least=None):
        return compare(work, "calls/s", {library: found[name] for library, found in rates.items()}, at_least)

    return [
        row(f"{CALLS:,} tiny functions", "many", 10),
        row(f"{CALLS:,} tiny functions, through map where there is one", "map"),
        row("One function at a time", "one", 4),
    ]


def square(number):
    return number * number


def rate(run, calls, rounds):
    """The median, after a short round to warm up."""
    run(range(CALLS_IN_TURN))
    expected, times = [square(number) for number in range(calls)], []
    for _ in range(rounds):
        began = time.perf_counter()
        results = run(range(calls))
        times.append(time.perf_counter() - began)
        check(results == expected)
    return calls / statistics.median(times)


def time_all(submit, gather, get, map_all=None):
    many = rate(lambda numbers: gather([submit(number) for number in numbers]), CALLS, rounds=3)
    emit("many", many)
    emit("map", rate(map_all, CALLS, rounds=3) if map_all else many)
    emit("one", rate(lambda numbers: [get(submit(number)) for number in numbers], CALLS_IN_TURN, rounds=3))


def xparl():
    import remote

    function = remote.remote_function(square)
    with remote.connect():
        time_all(function, remote.gather, lambda future: future.get(), function.map)


def ray():
    import ray

    ray.init()
    time_all(ray.remote(square).remote, ray.get, ray.get)
    ray.shutdown()


def dask():
    from distributed import Client

    with Client() as client:
        time_all(
            lambda number: client.submit(square, number, pure=False),
            client.gather,
            lambda future: future.result(),
            lambda numbers: client.gather(client.map(square, numbers, pure=False)),
        )


LIBRARIES = {"xparl": xparl, "Ray": ray, "Dask": dask}

if __name__ == "__main__":
    LIBRARIES[sys.argv[1]]()
