"""The input and output of a stopped thread's debugger, which lead to the terminal of one of the actor's callers."""

from __future__ import annotations

import io
import os
import time
from collections.abc import Callable

from remote.calls.debugging import Prompt, Reply
from remote.job.actor.caller import Caller
from remote.job.actor.questions import Absent, Questions

_TYPING_POLL_S = 0.03
_WAITING_POLL_S = 0.25


class Unreachable(Exception):
    """No terminal can ever reach this actor."""


class DebugConsole(io.TextIOBase):
    """`describe` completes "This actor is ...". `is_cancelled` says whether to stop waiting for a line."""

    def __init__(
        self, questions: Questions, job: str, label: str, describe: Callable[[], str], is_cancelled: Callable[[], bool]
    ) -> None:
        self._questions, self._job, self._label = questions, job, label
        self._describe, self._is_cancelled = describe, is_cancelled
        self._session = os.urandom(8).hex()
        self._output = self._prompt = ""
        self._shown_by: Caller | None = None

    def write(self, text: str) -> int:
        self._output += text
        return len(text)

    def readline(self, size: int | None = -1) -> str:  # type: ignore[override]
        """Wait for a line from any terminal. An empty text is the end of the input, at which pdb quits."""
        self._prompt = self._output.rpartition("\n")[2]
        delay_s, has_said = _TYPING_POLL_S, False
        while not self._is_cancelled():
            time.sleep(delay_s)  # Before the first prompt, this lets what the actor has printed arrive first.
            reply = self._ask_for_line()
            if reply.state in ("typed", "leaving"):
                return reply.line
            if reply.state == "unreachable":
                raise Unreachable
            if reply.state == "no_terminal" and not has_said:
                self._questions.say(f"is {self._describe()}, and waits for a debugger. Run: xparl debug {self._job}")
            has_said = reply.state == "no_terminal"
            delay_s = _TYPING_POLL_S if reply.state == "shown" else _WAITING_POLL_S
        return ""

    def leave(self) -> None:
        """Give up the turn at the terminal."""
        output, self._output = self._output, ""
        self._end_turn(output)

    def _end_turn(self, output: str) -> None:
        caller, self._shown_by = self._shown_by, None
        if caller:
            self._questions.tell("debug_leave", self._session, output, of=caller)

    def _ask_for_line(self) -> Reply:
        """Ask each possible terminal in turn, and return the reply of the first that is one."""
        questions, output, debugger = self._questions, self._output, self._questions.debugger
        prompt = Prompt(self._session, f"{self._label} ({self._job}) is {self._describe()}", output, self._prompt)
        for caller in questions.possible_terminals():
            try:
                # A caller that is frozen must not keep out a debugger that attaches meanwhile.
                reply: Reply = questions.ask(
                    "debug_prompt", prompt, of=caller, give_up=lambda: questions.debugger is not debugger
                )
            except Absent:
                if questions.debugger is not debugger:
                    return Reply("busy")
                continue
            if reply.state in ("typed", "shown"):
                if caller is not self._shown_by:
                    self._end_turn("xparl: the debugger has moved to another terminal\n")
                self._shown_by, self._output = caller, self._output[len(output) :]
            if reply.state != "no_terminal":
                return reply
        return Reply("no_terminal")
