"""The exchange of one invitation's steps, in order and each with a deadline. Both ends use it."""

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

STEP_TIMEOUT_S = 20.0
"""The timeout of a step that needs no answer from a person."""
LINGER_MS = 500
_TRIES = 3
_MAX_UNREAD = 4


class Conversation:
    """Any early end raises `ClusterError`. Both people see its text, which names the two sides as `us` and `them`."""

    def __init__(self, loop: EventLoop, transmit: Callable[[m.Message], None], us: str, them: str) -> None:
        self._loop, self._transmit, self._us, self._them = loop, transmit, us, them
        self._unread: deque[Step] = deque()
        self._error: ClusterError | None = None

    def send(self, step: Step) -> None:
        self._transmit(m.Invitation(step))

    def receive(self, message: m.Message) -> None:
        match message:
            case m.Invitation(Quit(why)):
                self.end(ClusterError(why))
            case m.Invitation(step) if len(self._unread) < _MAX_UNREAD:
                self._unread.append(step)
            case _:
                self.end(self._unexpected())

    def end(self, error: ClusterError) -> None:
        self._error = self._error or error

    def expect(self, kind: type[S], timeout_s: float = STEP_TIMEOUT_S) -> S:
        self._wait(lambda: self._unread, time.monotonic() + timeout_s, self._them, timeout_s)
        step = self._unread.popleft()
        if not isinstance(step, kind):
            raise self._unexpected()
        return step

    def confirm(self, terminal: Terminal, code: str, timeout_s: float) -> None:
        """Return once the user has typed the code. A plain "yes" could have been meant for an earlier invitation."""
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
    def sharing_errors(self) -> Iterator[None]:
        """If the block fails on this side, send the reason to the other side."""
        try:
            yield
        except KeyboardInterrupt:
            self.send(Quit(f"{self._us} broke off"))
            raise
        except (ClusterError, OSError) as error:
            if error is not self._error:
                self.send(Quit(printable(str(error))))
            raise

    def _wait(self, ready: Callable[[], object], deadline: float, who: str, timeout_s: float) -> None:
        while not ready():
            if self._error:
                raise self._error
            if (left_s := deadline - time.monotonic()) <= 0:
                raise ClusterError(f"{who} did not answer in {format_duration(timeout_s)}")
            self._loop.step(left_s)

    def _unexpected(self) -> ClusterError:
        return ClusterError(f"{self._them} sent something unexpected. Check that both run the same release of xparl")
