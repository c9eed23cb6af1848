"""The terminal of the user at this end of an invitation. Input is read on the event loop, so that it never blocks."""

import contextlib
import os
import signal
import stat
from collections.abc import Callable

from remote.transport.event_loop import EventLoop

TRUST = "Jobs run as the worker's Unix user, so members and workers can run code as each other."
_LINE_BYTES = 200


def on_stop_signals(handler: Callable[..., None]) -> contextlib.ExitStack:
    """Within a `with` block, handle Ctrl-C, SIGTERM and a closed terminal, except signals that are being ignored."""
    stack = contextlib.ExitStack()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            stack.callback(signal.signal, number, signal.signal(number, handler))
    return stack


class Terminal:
    """`say` shows one line, which may hold a stranger's text. Answers are lines on `fd`."""

    def __init__(self, say: Callable[[str], None], fd: int = 0) -> None:
        self.say, self._fd = say, fd
        self.on_line: Callable[[str], None] | None = None
        """Gets each typed line. While it is None, lines are dropped."""
        self.closed = False
        self._partial = b""

    def can_answer(self) -> bool:
        mode = os.fstat(self._fd).st_mode
        return os.isatty(self._fd) or stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)

    def listen(self, loop: EventLoop) -> None:
        loop.watch(self._fd, lambda: self._read(loop))

    def _read(self, loop: EventLoop) -> None:
        data = os.read(self._fd, 4096)
        if not data:
            self.closed, data = True, b"\n" if self._partial else b""
            loop.unwatch(self._fd)
        *lines, rest = (self._partial + data).split(b"\n")
        self._partial = rest[:_LINE_BYTES]
        for line in lines:
            if self.on_line:
                self.on_line(line.decode("utf-8-sig", errors="replace"))
