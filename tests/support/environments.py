"""Gymnasium environments for the tests of `remote.VectorEnv`, and a strict comparison of what they give."""

import os

import gymnasium
import numpy as np
from gymnasium import spaces

from tests.support.probe import hold


class Names(gymnasium.Space):
    """A space of which Gymnasium knows nothing."""

    def sample(self, mask=None, probability=None):
        return frozenset(self.np_random.choice(list("abc"), 2).tolist())

    def __eq__(self, other):
        return isinstance(other, Names)


def every_space():
    return spaces.Dict(
        image=spaces.Box(0, 255, (200, 200), np.uint8),  # With two environments it is too large to go inside a pickle.
        scalar=spaces.Box(-1, 1, (), np.float64),
        nothing=spaces.Box(0, 1, (0, 2)),
        choices=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiDiscrete([[2, 3]]), spaces.MultiBinary(3)]),
        text=spaces.Text(5, charset="abc"),
        sequence=spaces.Sequence(spaces.Discrete(4)),
        graph=spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(2)),
        either=spaces.OneOf([spaces.Discrete(2), spaces.Box(0, 1, (2,))]),
        names=Names(),
    )


class Echo(gymnasium.Env):
    """Gives random observations and ends at random. Its infos vary in keys and types, and it reuses their memory."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 7}
    render_mode = "rgb_array"

    def __init__(self, index=0, observation_space=None, action_space=None, closes_in=None):
        self.index, self.closes_in, self.trouble = index, closes_in, []
        self.observation_space = spaces.Box(-1, 1, (2,)) if observation_space is None else observation_space
        self.action_space = spaces.Discrete(3) if action_space is None else action_space
        self.info = {"counts": np.zeros(2, int)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._run_trouble()
        self.observation_space.seed(int(self.np_random.integers(1000)))
        self.info["counts"][:] = 0
        self.info["options"] = repr(options)
        return self.observation_space.sample(), self.info

    def step(self, action):
        self._run_trouble()
        self.info["counts"] += 1
        draw = self.np_random.random()
        info = self.info if draw < 0.5 else {"seen": [action], "mixed": 1 if draw < 0.8 else 1.5, "deep": {"x": draw}}
        return self.observation_space.sample(), np.float32(draw), draw < 0.2, np.bool_(0.15 < draw < 0.3), info

    def render(self):
        return np.full((2, 2, 3), self.index, np.uint8)

    def scaled(self, factor, offset=0):
        return self.index * factor + offset

    def pid(self):
        return os.getpid()

    def close(self):
        if self.closes_in:
            with (self.closes_in / f"{self.index}.closed").open("a") as file:
                file.write("x")
        self._run_trouble()

    def _run_trouble(self):
        """A test puts an exception to raise, an exit code or a gate to wait at in `trouble`."""
        if self.trouble:
            trouble = self.trouble.pop()
            if isinstance(trouble, Exception):
                raise trouble
            if isinstance(trouble, int):
                os._exit(trouble)
            hold(trouble)


def assert_same(ours, theirs):
    """The types, dtypes, shapes and the order of keys count too."""
    assert type(ours) is type(theirs)
    if isinstance(ours, dict):
        assert_same(list(ours.items()), list(theirs.items()))
    elif isinstance(ours, np.ndarray):
        assert (ours.dtype, ours.shape, ours.flags.writeable) == (theirs.dtype, theirs.shape, True)
        assert_same(ours.tolist(), theirs.tolist()) if ours.dtype == object else np.testing.assert_equal(ours, theirs)
    elif isinstance(ours, list | tuple):
        for one, other in zip(ours, theirs, strict=True):
            assert_same(one, other)
    else:
        assert ours == theirs
