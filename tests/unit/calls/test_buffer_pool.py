import weakref

import numpy
import pyarrow
import pytest

from remote.calls.buffer_pool import BufferPool
from remote.transport.event_loop import EventLoop
from tests.support.waiting import until

SIZE = 1 << 20


@pytest.fixture
def loop():
    yield (made := EventLoop())
    made.close()


@pytest.mark.parametrize(
    "view", [memoryview, pyarrow.py_buffer, lambda buffer: numpy.ndarray(SIZE // 8, float, buffer)[5:9].reshape(2, 2)]
)
def test_a_buffer_is_handed_out_again_only_when_no_view_of_it_is_left(loop, view):
    buffer_pool = BufferPool(loop)
    buffer = buffer_pool.allocate(SIZE)
    first, kept = weakref.ref(buffer), view(buffer)
    del buffer
    second = buffer_pool.allocate(SIZE)
    assert second is not first()
    del kept
    assert buffer_pool.allocate(SIZE) is first()


def test_unused_buffers_are_let_go(loop):
    buffer_pool = BufferPool(loop)
    buffer = weakref.ref(buffer_pool.allocate(SIZE))
    assert buffer() is not None
    until(lambda: loop.step(0.05) or buffer() is None)
