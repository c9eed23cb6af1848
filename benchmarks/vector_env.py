"""CartPole stepped by the client's policy, on our vector environment and on Gymnasium's two."""

import statistics
import sys
from collections import defaultdict

from benchmarks.harness import check, compare, emit, measure, rate
from benchmarks.libraries import Library
from benchmarks.subject import act
from benchmarks.workloads import policy

PEER, FLOOR = "AsyncVectorEnv", "SyncVectorEnv"
OPTIONS = {"xparl": {}, "one actor": {"actors": 1}, "four actors": {"actors": 4, "n_cpu": 0}}


def vector_env(_):
    few, many = _rates(4, [*OPTIONS, PEER, FLOOR], repeats=3), _rates(32, ["xparl", PEER, FLOOR], repeats=1)

    def row(work, rates, ours, target=None):
        values = {"xparl": rates[ours], PEER: rates[PEER], FLOOR: rates[FLOOR]}
        return compare(work, "steps/s", values, target, peers=[PEER])

    return [
        row("CartPole, 4 environments stepped by the client's policy", few, "xparl", 1.5),
        row("The same, with actors=1", few, "one actor"),
        row("The same, with an actor for each environment", few, "four actors"),
        row("CartPole, 32 environments stepped by the client's policy", many, "xparl"),
    ]


def _rates(count, subjects, repeats):
    """Subjects take turns, so that a slow spell of the machine does not fall on one alone."""
    samples = defaultdict(list)
    for subject in subjects * repeats:
        samples[subject].append(measure("benchmarks.vector_env", subject, count)["stepping"])
    return {subject: statistics.median(values) for subject, values in samples.items()}


def _make(subject, count):
    import gymnasium

    env_fns = [lambda: gymnasium.make("CartPole-v1")] * count
    if subject in (PEER, FLOOR):
        return getattr(gymnasium.vector, subject)(env_fns)
    import remote

    remote.connect()
    return remote.VectorEnv(env_fns, **OPTIONS[subject])


async def main(subject, count):
    envs = _make(subject, count)
    weights, observations = policy(), envs.reset(seed=0)[0]

    async def step(_):
        nonlocal observations
        observations, rewards, *_ = envs.step(act(weights, observations))
        check(observations.shape == (count, 4) and rewards.shape == (count,))

    emit("stepping", await rate(step, count, rounds=3))
    envs.close()


if __name__ == "__main__":
    Library().run(main(sys.argv[1], int(sys.argv[2])))
