"""What each library is asked to do, with every answer checked. Run as `python -m`, with a library and row names."""

import os
import sys
import time

import numpy as np

from benchmarks.harness import MIB, check, emit, everyone, pss_mib, rate
from benchmarks.libraries import LIBRARIES
from benchmarks.subject import FRAME, act, read_stamp, stamp

GB = 1e9


def policy():
    random = np.random.default_rng(0)
    return random.normal(size=(4, 32)).astype(np.float32), random.normal(size=32).astype(np.float32)


async def calls(library, actors):
    async def step(number):
        check(await library.call(actors[0], "add", number, 1) == number + 1)

    return await rate(step)


async def pipelined(library, actors):
    async def step(number):
        results = await library.call_all([(actors[0], "add", (number, n)) for n in range(1000)])
        check(results == list(range(number, number + 1000)))

    return await rate(step, 1000)


async def lockstep(library, actors):
    async def step(number):
        frames = await library.call_all([(actor, "observe", (number,)) for actor in actors[:4]])
        check(all(frame.shape == FRAME and frame[0, 0, 0] == number % 251 for frame in frames))

    return await rate(step, 4)


def argument(size, method="take"):
    async def workload(library, actors):
        array = np.ones(size, np.uint8)

        async def step(number):
            mark = number % 251
            expected = {"take": (size, mark), "modify": mark + 1, "keep": mark}[method]
            check(await library.call(actors[0], method, stamp(array, number)) == expected)

        return await rate(step, size / GB)

    return workload


def result(size):
    async def workload(library, actors):
        async def step(number):
            array = await library.call(actors[0], "give", size, number)
            check(len(array) == size and read_stamp(array) == number % 251)

        return await rate(step, size / GB)

    return workload


async def broadcast(library, actors):
    weights = np.ones(100 * MIB, np.uint8)

    async def step(number):
        answers = await library.broadcast(actors[:8], "load", stamp(weights, number))
        check(answers == [(len(weights) // 4096, number % 251)] * 8)

    return 1000 / await rate(step)


async def stepping(library, actors):
    weights = policy()
    observations = await library.call_all([(actor, "reset", (seed,)) for seed, actor in enumerate(actors[:4])])

    async def step(_):
        nonlocal observations
        actions = act(weights, np.stack(observations)).tolist()
        answers = await library.call_all([(actor, "step", (a,)) for actor, a in zip(actors, actions, strict=False)])
        observations = [observation for observation, _ in answers]
        check(all(observation.shape == (4,) and reward == 1 for observation, reward in answers))

    return await rate(step, 4)


async def rollouts(library, actors):
    weights = policy()
    await library.call_all([(actor, "reset", (seed,)) for seed, actor in enumerate(actors[:4])])

    async def step(_):
        batches = await library.call_all([(actor, "rollout", (weights, 64)) for actor in actors[:4]])
        check(all(batch.shape == (64, 4) for batch in batches))

    return await rate(step, 4 * 64)


async def lives(library, actors):
    pids = {await library.call(actor, "pid") for actor in actors}

    async def step(_):
        actor = await library.create()
        pid = await library.call(actor, "pid")
        check(pid not in pids)
        pids.add(pid)
        await library.destroy(actor)

    return await rate(step)


async def startup(library, actors):
    return time.monotonic() - float(os.environ["BENCHMARK_BEGAN"])


async def memory(library, actors):
    time.sleep(1)
    return pss_mib(everyone())


WORKLOADS = {
    "startup": (startup, 1),
    "memory": (memory, 5),
    "calls": (calls, 1),
    "pipelined": (pipelined, 1),
    "lockstep": (lockstep, 4),
    "argument_1": (argument(MIB), 1),
    "result_1": (result(MIB), 1),
    "argument_100": (argument(100 * MIB), 1),
    "result_100": (result(100 * MIB), 1),
    "modify_1": (argument(MIB, "modify"), 1),
    "modify_100": (argument(100 * MIB, "modify"), 1),
    "keep_1": (argument(MIB, "keep"), 1),
    "broadcast": (broadcast, 8),
    "stepping": (stepping, 4),
    "rollouts": (rollouts, 4),
    "lives": (lives, 1),
}


async def main(library, names):
    count = max(WORKLOADS[name][1] for name in names)
    await library.start(count, apart="BENCHMARK_APART" in os.environ)
    actors = [await library.create() for _ in range(count)]
    check(await library.call_all([(actor, "add", (1, 2)) for actor in actors]) == [3] * count)
    for name in names:
        emit(name, await WORKLOADS[name][0](library, actors))
    await library.stop()


if __name__ == "__main__":
    chosen = LIBRARIES[sys.argv[1]]()
    chosen.run(main(chosen, sys.argv[2:]))
