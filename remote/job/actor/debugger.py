"""A pdb that talks to a caller's terminal, and never stops in xparl's own code, where a lock may be held."""

from __future__ import annotations

import contextlib
import dis
import inspect
import linecache
import pdb
import sys
import time
import traceback
from types import FrameType, TracebackType
from typing import Any

from remote.calls.pickling import errors
from remote.job.actor import interruption
from remote.job.actor.debug_console import DebugConsole, Unreachable
from remote.job.actor.questions import Absent, Questions

_SOURCE_TIMEOUT_S = 2.0
_CAN_SUSPEND = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Debugger(pdb.Pdb):
    """One thread's debugger."""

    def __init__(self, questions: Questions, job: str, label: str) -> None:
        self._questions = questions
        self._console = DebugConsole(questions, job, label, self._describe, self._is_cancelled)
        console: Any = self._console
        super().__init__(stdin=console, stdout=console, nosigint=True, readrc=False)
        self.is_interacting = False
        self._stopped_in: FrameType | None = None
        self._outermost: FrameType | None = None
        """The frame in which the user's code was entered. Stepping ends when that frame does."""
        self._is_stepping = False
        self._error = ""
        self._cancellation: BaseException | None = None

    def stop_at(self, frame: FrameType, header: str | None, commands: list[str]) -> None:
        if header is not None:
            self.message(header)
        self._outermost = _outermost_of_user(frame)
        self.rcLines.extend(commands)
        self.enterframe = None  # Newer Pythons leave this set after `quit`, and would then pass over every breakpoint.
        self.set_trace(frame)

    def examine(self, frames: TracebackType | None, error: BaseException | None) -> None:
        """Open the prompt at the end of a traceback, if the user's code is in it. `error` is named, if it is known."""
        while frames and _is_ours(frames.tb_frame):
            frames = frames.tb_next
        if frames:
            self._error = errors.summary(error).partition("\n")[0] if error else "an error"
            try:
                self.reset()
                self.interaction(None, frames)
            finally:
                self._error = ""

    def interaction(self, frame: FrameType | None, frames: Any) -> None:
        self._stopped_in, self._outermost = frame, frame and _outermost_of_user(frame)
        self.is_interacting, self._is_stepping = True, frame is not None
        try:
            self._fetch_script(traceback.walk_stack(frame) if frame else traceback.walk_tb(frames))
            with contextlib.suppress(AttributeError, OSError, ValueError):  # The user's code may replace the stream.
                sys.stdout.flush()
            super().interaction(frame, frames)
        except Unreachable:
            self._questions.say(
                f"was {self._describe()}, but goes on: its program has no terminal, and `xparl debug` cannot reach "
                "an embedded cluster. Run the program in a terminal, or use `xparl start`"
            )
            self.forget()
            self.cmdqueue.clear()
            self.set_continue()
        finally:
            self.is_interacting, self._stopped_in = False, None
            if not (frame and self._is_stepping):  # After a step, the next prompt should follow in the same turn.
                self._console.leave()
        cancellation, self._cancellation = self._cancellation, None
        if cancellation:
            raise cancellation

    def set_continue(self) -> None:
        self._is_stepping, self._outermost = False, None
        super().set_continue()

    def set_quit(self) -> None:
        self._is_stepping, self._outermost = False, None
        super().set_quit()

    def stop_here(self, frame: FrameType) -> bool:
        return super().stop_here(frame) and _outermost_of_user(frame) is self._outermost and not _is_ours(frame)

    def dispatch_return(self, frame: FrameType, arg: Any) -> Any:
        trace = super().dispatch_return(frame, arg)
        if frame is self._outermost and _is_returning(frame):
            self._end_stepping()
        return trace

    def dispatch_exception(self, frame: FrameType, arg: Any) -> Any:
        inner = arg[2] and arg[2].tb_next
        if inner and inner.tb_frame is self._outermost:
            self._end_stepping()
        return super().dispatch_exception(frame, arg)

    def _end_stepping(self) -> None:
        self.set_continue()
        self._console.leave()

    def get_stack(self, f: FrameType | None, t: TracebackType | None) -> tuple[list[tuple[FrameType, int]], int]:
        """Leave out xparl's frames, and those of the libraries through which xparl calls the user's code."""
        stack, index = super().get_stack(f, t)
        first = next((place for place, (frame, _) in enumerate(stack) if frame is self._outermost), 0)
        shown = [entry for entry in stack[first:] if not _is_ours(entry[0])] or stack
        return shown, shown.index(stack[index]) if stack[index] in shown else len(shown) - 1

    def do_interact(self, arg: str) -> None:
        """Start an interactive interpreter with the names of the current scope."""
        streams = sys.stdin, sys.stdout, sys.stderr
        sys.stdin = sys.stdout = sys.stderr = self._console
        try:
            super().do_interact(arg)
        finally:
            sys.stdin, sys.stdout, sys.stderr = streams

    def _describe(self) -> str:
        frame, line = self.stack[self.curindex]
        place = f"stopped in {frame.f_code.co_name} at {frame.f_code.co_filename}:{line}"
        return f"{place} after {self._error}" if self._error else place

    def _is_cancelled(self) -> bool:
        """Note a `remote.cancel`. Its error is raised once the prompt has closed, since pdb would swallow it."""
        self._cancellation = self._cancellation or interruption.take_request(self._stopped_in)
        return self._cancellation is not None

    def _fetch_script(self, stack: Any) -> None:
        """Get the source of the main script or of a notebook's cells, which only the creator is sure to have."""
        files = {frame.f_code.co_filename for frame, _ in stack if frame.f_globals.get("__name__") == "__main__"}
        deadline = time.monotonic() + _SOURCE_TIMEOUT_S
        for file in files - _fetched:
            with contextlib.suppress(Absent):
                if lines := self._questions.ask("source", file, give_up=lambda: time.monotonic() > deadline):
                    # Without a modification time, `linecache` never reads the file.
                    linecache.cache[file] = linecache.cache[self.canonic(file)] = 0, None, lines, file
                _fetched.add(file)


_fetched: set[str] = set()


def _is_ours(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("remote.")


def _outermost_of_user(frame: FrameType) -> FrameType:
    while frame.f_back and not _is_ours(frame.f_back):
        frame = frame.f_back
    return frame


def _is_returning(frame: FrameType) -> bool:
    """Tell a frame's end from a `yield` or an `await`, which Python also reports as a return."""
    code = frame.f_code
    return not code.co_flags & _CAN_SUSPEND or dis.opname[code.co_code[frame.f_lasti]].startswith("RETURN_")
