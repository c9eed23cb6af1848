"""Writing an actor's Python stacks when its worker signals for them."""

from __future__ import annotations

import faulthandler
import gc
import os
import signal
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from remote.job_protocol import messages as job_messages

if TYPE_CHECKING:
    import asyncio

_MOST_TASKS = 200
_GENERATOR_STEPS = ("anext_awaitable", "async_generator_asend")
"""These stand between a coroutine and the async generator that it awaits. Only `gc` can see what they refer to."""
_fd = -1


def write_on_signal(fd: int) -> None:
    """Have the signal write each thread's stack. `faulthandler` does that in C, even while the GIL is held."""
    global _fd
    _fd = fd
    faulthandler.register(job_messages.stack_signal(), fd)


def include_tasks(loop: asyncio.AbstractEventLoop) -> None:
    """Have the signal write the tasks' stacks too, since a waiting coroutine is on no thread's stack."""
    import asyncio

    def write(*_: object) -> None:
        for task in list(asyncio.all_tasks(loop))[:_MOST_TASKS]:
            if lines := list(_awaits(task.get_coro())):
                text = "\n".join([f"\nTask {task.get_name()} (most recent call first):", *reversed(lines), ""])
                os.write(_fd, text.encode(errors="backslashreplace"))

    faulthandler.unregister(job_messages.stack_signal())
    signal.signal(job_messages.stack_signal(), write)
    faulthandler.register(job_messages.stack_signal(), _fd, chain=True)


def _awaits(waiting: Any) -> Iterator[str]:
    """Yield the frames of a coroutine and of those that it awaits, leaving out xparl's own."""
    while waiting is not None:
        if type(waiting).__name__ in _GENERATOR_STEPS:
            waiting = gc.get_referents(waiting)[0]
            continue
        frame = getattr(waiting, "cr_frame", None) or getattr(waiting, "ag_frame", None)
        if frame and not frame.f_globals.get("__name__", "").startswith("remote.job."):
            yield f'  File "{frame.f_code.co_filename}", line {frame.f_lineno} in {frame.f_code.co_name}'
        waiting = getattr(waiting, "cr_await", None) or getattr(waiting, "ag_await", None)
