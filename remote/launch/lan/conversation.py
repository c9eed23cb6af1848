"""One invitation, from either end: the steps in order, each with a deadline."""

from __future__ import annotations

import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import TypeVar

from remote.exceptions import ClusterError
from remote.launch.lan.terminal import Terminal
from remote.protocol import messages as m
from remote.protocol.messages import Quit, Step
from remote.protocol.records import printable
from remote.resources import format_duration
from remote.transport.event_loop import EventLoop

S = TypeVar("S", bound=Step)

STEP_S = 20.0
"""For a step that needs no person."""
LINGER_MS = 500
_TRIES = 3
_UNREAD = 4


class Conversation:
    """Whatever ends it early is a `ClusterError`, in words that are true on both sides."""

    def __init__(self, loop: EventLoop, transmit: Callable[[m.Message], None], us: str, them: str) -> None:
        self._loop, self._transmit, self._us, self._them = loop, transmit, us, them
        self._unread: deque[Step] = deque()
        self._ending: ClusterError | None = None

    def send(self, step: Step) -> None:
        self._transmit(m.Invitation(step))

    def hear(self, message: m.Message) -> None:
        match message:
            case m.Invitation(Quit(why)):
                self.end(ClusterError(why))
            case m.Invitation(step) if len(self._unread) < _UNREAD:
                self._unread.append(step)
            case _:
                self.end(self._confused())

    def end(self, error: ClusterError) -> None:
        self._ending = self._ending or error

    def expect(self, kind: type[S], timeout_s: float = STEP_S) -> S:
        self._wait(lambda: self._unread, time.monotonic() + timeout_s, self._them, timeout_s)
        if not isinstance(step := self._unread.popleft(), kind):
            raise self._confused()
        return step

    def confirm(self, terminal: Terminal, code: str, timeout_s: float) -> None:
        """Return once our person has typed the code. A "yes" could have been meant for an earlier invitation."""
        lines: deque[str] = deque(maxlen=_TRIES)
        deadline, terminal.on_line = time.monotonic() + timeout_s, lines.append
        try:
            for tries_left in reversed(range(_TRIES)):
                self._wait(lambda: lines or terminal.closed, deadline, self._us, timeout_s)
                if not lines:
                    raise ClusterError(f"{self._us} cannot answer: standard input has ended")
                answer = "".join(filter(str.isalnum, lines.popleft())).casefold()
                if answer == code.replace("-", ""):
                    return
                if answer in ("n", "no"):
                    break
                if tries_left:
                    terminal.say('That is not the code. Type its six digits, or "no".')
        finally:
            terminal.on_line = None
        raise ClusterError(f"{self._us} declined")

    @contextlib.contextmanager
    def telling_why(self) -> Iterator[None]:
        """If we give up, the other side hears the reason."""
        try:
            yield
        except KeyboardInterrupt:
            self.send(Quit(f"{self._us} broke off"))
            raise
        except (ClusterError, OSError) as error:
            if error is not self._ending:
                self.send(Quit(printable(str(error))))
            raise

    def _wait(self, ready: Callable[[], object], deadline: float, who: str, timeout_s: float) -> None:
        while not ready():
            if self._ending:
                raise self._ending
            if (left_s := deadline - time.monotonic()) <= 0:
                raise ClusterError(f"{who} did not answer in {format_duration(timeout_s)}")
            self._loop.step(left_s)

    def _confused(self) -> ClusterError:
        return ClusterError(f"{self._them} sent something unexpected. Check that both run the same release of xparl")
