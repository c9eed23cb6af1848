"""Small arrays, which are pickled without a pickler."""

import pickle

import numpy as np
import pytest

from remote.calls.pickling import arrays, renaming


@pytest.mark.parametrize("dtype", ["?", "u1", "i8", "f2", "f4", "c16", "g"])
@pytest.mark.parametrize("shape", [(), (1,), (300,), (3, 4), (2, 3, 4, 5)])
def test_it_loads_as_a_private_and_writable_copy(dtype, shape):
    array = np.array(np.random.default_rng(0).random(shape) * 9, dtype)
    array.flags.writeable = False
    loaded = pickle.loads(arrays.dump_small(array))
    assert type(loaded) is np.ndarray and loaded.dtype == array.dtype and loaded.shape == shape
    assert np.array_equal(loaded, array) and loaded.flags.writeable and loaded.flags.aligned


def test_it_is_a_pickle_that_tools_can_read():
    array = np.frombuffer(b"/mirror/file", "u1").copy()
    assert pickle.loads(renaming.replace_in_strings(arrays.dump_small(array), "/mirror", "")).tobytes() == bytes(array)


@pytest.mark.parametrize(
    "value",
    [
        [1],
        np.float32(1),
        np.zeros(0),
        np.zeros(8192),
        np.zeros(9)[1:],
        np.zeros((2, 3), order="F"),
        np.zeros(2, object),
        np.zeros(2, ">f4"),
        np.zeros(2, "M8"),
        np.zeros(2, "M8[s]"),
        np.zeros(2, "i4,f4"),
        np.zeros(2, np.dtype("f4", metadata={"unit": "m"})),
        np.ma.zeros(2),
    ],
)
def test_anything_else_is_left_to_the_pickler(value):
    assert arrays.dump_small(value) is None
