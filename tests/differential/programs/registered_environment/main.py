"""Makes environments by name: one that an import registers, and one that the script registers."""

import corridor  # noqa: F401
import gymnasium

import remote

gymnasium.register("ShortPole-v0", entry_point="gymnasium.envs.classic_control:CartPoleEnv", max_episode_steps=4)


@remote.remote_class(n_cpu=0)
class Sampler:
    def __init__(self, name):
        self.env = gymnasium.make(name)

    def episode(self, seed):
        observation, _ = self.env.reset(seed=seed)
        total, done = 0.0, False
        while not done:
            observation, reward, terminated, truncated, _ = self.env.step(1)
            total, done = total + reward, terminated or truncated
        return total, observation.tolist()


remote.connect()
for name in ("Corridor-v0", "ShortPole-v0"):
    sampler = Sampler(name)
    print([sampler.episode(seed) for seed in range(3)])
