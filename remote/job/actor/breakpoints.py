"""Opening the debugger at `breakpoint()`, and after an error. An actor that does neither never imports pdb."""

from __future__ import annotations

import os
import sys
import threading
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
        imports.when_imported("pdb", self._replace_set_trace)

    def after_error(self, error: BaseException) -> None:
        """Open the debugger where the error was raised, if the program has asked for that."""
        if os.environ.get(POST_MORTEM_VARIABLE, "0") in ("", "0") or os.getpid() != self._pid:
            return
        import bdb

        if isinstance(error, Exception) and not isinstance(error, bdb.BdbQuit):
            self._debugger().examine(error)

    def _replace_set_trace(self, *_: object) -> None:
        pdb: Any = sys.modules["pdb"]

        def set_trace(*, header: str | None = None, commands: list[str] | None = None) -> None:
            if os.getpid() != self._pid:  # A forked child must not touch the actor's sockets.
                print("xparl: a process that an actor has forked cannot stop at a breakpoint", file=sys.stderr)
            elif not (debugger := self._debugger()).is_interacting:
                debugger.stop_at(sys._getframe(1), header, commands or [])

        pdb.set_trace = set_trace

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
