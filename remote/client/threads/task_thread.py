"""A thread that runs tasks in order, for work that may block and so must stay off the I/O thread."""

from __future__ import annotations

import threading
import traceback
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

from remote.client.output import notice


class TaskThread:
    """The thread starts at once, since Python starts none at exit. After `close`, `add` runs a task itself."""

    def __init__(self, name: str) -> None:
        self._queue: SimpleQueue[tuple[Callable[..., object], tuple[Any, ...]] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()
        self._closed = False

    def add(self, action: Callable[..., object], *args: Any) -> None:
        if self._closed:
            _attempt(action, args)
        else:
            self._queue.put((action, args))

    def _run(self) -> None:
        while task := self._queue.get():
            _attempt(*task)
            del task

    def close(self, timeout_s: float) -> None:
        self._closed = True
        self._queue.put(None)
        if self._thread is not threading.current_thread():
            self._thread.join(timeout_s)


def _attempt(action: Callable[..., object], args: tuple[Any, ...]) -> None:
    try:
        action(*args)
    except BaseException:
        notice(f"a callback raised:\n{traceback.format_exc()}")
