"""The stepping workload on Gymnasium's own process-based vector environment. Run as `python -m`."""

import gymnasium

from benchmarks.harness import check, emit, rate
from benchmarks.libraries import Library
from benchmarks.subject import act
from benchmarks.workloads import policy


async def main():
    envs = gymnasium.vector.AsyncVectorEnv([lambda: gymnasium.make("CartPole-v1")] * 4)
    weights, observations = policy(), envs.reset(seed=0)[0]

    async def step(_):
        nonlocal observations
        observations = envs.step(act(weights, observations))[0]
        check(observations.shape == (4, 4))

    emit("stepping", await rate(step, 4))
    envs.close()


if __name__ == "__main__":
    Library().run(main())
