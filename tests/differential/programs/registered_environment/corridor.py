import gymnasium
import numpy as np


class Corridor(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 100, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, length=5):
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = int(self.np_random.integers(3))
        return np.array([self.place], np.float32), {}

    def step(self, action):
        self.place += int(action)
        return np.array([self.place], np.float32), -1.0, self.place >= self.length, False, {}


gymnasium.register("Corridor-v0", entry_point=Corridor)
