"""The one class that every library hosts."""

import os

import numpy as np

FRAME = (84, 84, 4)


def stamp(array, number):
    array[0] = array[len(array) // 2] = array[-1] = number % 251
    return array


def read_stamp(array):
    """None unless the three stamped places agree."""
    return int(array[0]) if array[0] == array[len(array) // 2] == array[-1] else None


def act(policy, observations):
    return (np.tanh(observations @ policy[0]) @ policy[1] > 0).astype(np.int64)


class Subject:
    def __init__(self):
        self.array = np.ones(0, np.uint8)
        self.frame = np.zeros(FRAME, np.uint8)
        self.kept = []

    def pid(self):
        return os.getpid()

    def add(self, a, b):
        return a + b

    def observe(self, number):
        self.frame[0, 0, 0] = number % 251
        return self.frame

    def take(self, array):
        return len(array), read_stamp(array)

    def give(self, size, number):
        if len(self.array) != size:
            self.array = np.ones(size, np.uint8)
        return stamp(self.array, number)

    def modify(self, array):
        if not array.flags.writeable:
            array = array.copy()
        array += 1
        return read_stamp(array)

    def keep(self, array):
        """As a replay buffer does: hold the last 256."""
        self.kept = [*self.kept[-255:], array]
        return read_stamp(array)

    def load(self, weights):
        """Read every page, as copying weights into a model would."""
        return int(weights[1::4096].sum()), read_stamp(weights)

    def reset(self, seed):
        import gymnasium

        self.env = gymnasium.make("CartPole-v1")
        return self.env.reset(seed=seed)[0]

    def step(self, action):
        observation, reward, terminated, truncated, _ = self.env.step(action)
        return self.env.reset()[0] if terminated or truncated else observation, reward

    def rollout(self, policy, steps):
        observations = [self.env.reset()[0]]
        for _ in range(steps - 1):
            observations.append(self.step(int(act(policy, observations[-1])))[0])
        return np.stack(observations)
