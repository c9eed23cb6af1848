"""Opening the debugger at `breakpoint()`, and after an error. An actor that does neither never imports pdb."""

from __future__ import annotations

import os
import sys
import threading
from types import TracebackType
from typing import TYPE_CHECKING, Any

from remote.calls.debugging import POST_MORTEM_VARIABLE, Reply
from remote.client.terminal import terminal
from remote.job.actor.questions import Absent, Questions
from remote.shipping import imports

if TYPE_CHECKING:
    from remote.job.actor.debugger import Debugger


class Breakpoints:
    def __init__(self, questions: Questions, job: str, label: str) -> None:
        self._questions, self._job, self._label = questions, job, label
        self._pid, self._local = os.getpid(), threading.local()

    def install(self) -> None:
        """Replace `pdb.set_trace` rather than `sys.breakpointhook`, so that Python still obeys `PYTHONBREAKPOINT`."""
        terminal.ask_creator = self._ask_creator
        imports.when_imported("pdb", self._replace_entries)

    def after_error(self, error: BaseException) -> None:
        """Open the debugger where the error was raised, if the program has asked for that."""
        if os.environ.get(POST_MORTEM_VARIABLE, "0") in ("", "0") or os.getpid() != self._pid:
            return
        import bdb

        if isinstance(error, Exception) and not isinstance(error, bdb.BdbQuit):
            self._debugger().examine(error.__traceback__, error)

    def _replace_entries(self, *_: object) -> None:
        pdb: Any = sys.modules["pdb"]

        def set_trace(*, header: str | None = None, commands: list[str] | None = None) -> None:
            if debugger := self._free_debugger():
                debugger.stop_at(sys._getframe(1), header, commands or [])

        def post_mortem(t: TracebackType | BaseException | None = None) -> None:
            given = t if t is not None else sys.exc_info()[1]
            error, frames = (given, given.__traceback__) if isinstance(given, BaseException) else (None, given)
            if frames is None:
                raise ValueError("post_mortem needs a traceback if no exception is being handled")
            if debugger := self._free_debugger():
                debugger.examine(frames, error)

        pdb.set_trace, pdb.post_mortem = set_trace, post_mortem

    def _free_debugger(self) -> Debugger | None:
        """Return this thread's debugger, unless it is at its prompt already or cannot be used."""
        if os.getpid() != self._pid:  # A forked child must not touch the actor's sockets.
            print("xparl: a process that an actor has forked cannot stop at a breakpoint", file=sys.stderr)
            return None
        debugger = self._debugger()
        return None if debugger.is_interacting else debugger

    def _debugger(self) -> Debugger:
        from remote.job.actor.debugger import Debugger

        if not hasattr(self._local, "debugger"):
            self._local.debugger = Debugger(self._questions, self._job, self._label)
        debugger: Debugger = self._local.debugger
        return debugger

    def _ask_creator(self, question: str, *args: Any) -> Any:
        try:
            return self._questions.ask_if_connected(question, *args)
        except Absent:
            return Reply("no_terminal")
