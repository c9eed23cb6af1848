"""This process's terminal, at which the debuggers of stopped actors take turns."""

from __future__ import annotations

import os
import select
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from remote.calls.debugging import Prompt, Reply
from remote.client.output import notice, write

_TURN_S = 2.0
"""A session that is silent for this long loses its turn. It may have died, or be waiting for another stopped actor."""


class DebuggerTerminal:
    """No method waits for input. Any thread may call them."""

    def __init__(self) -> None:
        self.ask_creator: Callable[..., Any] | None = None
        """An actor has no terminal, so it passes the questions of its own actors on through this function."""
        self.is_dedicated = False
        """True in `xparl debug`, where the input may be a pipe, and its end detaches instead of quitting pdb."""
        self._lock = threading.Lock()
        self._session, self._heard_at = "", 0.0
        self._is_prompting = self._at_end = False
        self._input = b""

    def prompt(self, prompt: Prompt) -> Reply:
        """Show the debugger's output if it is the session's turn, and return a line if one has been typed."""
        if self.ask_creator:
            reply: Reply = self.ask_creator("debug_prompt", prompt)
            return reply
        with self._lock:
            fd = self._input_fd()
            if fd is None:
                return Reply("no_terminal")
            if prompt.session != self._session:
                if self._is_taken():
                    return Reply("busy")
                self._end_prompt()
                notice(prompt.title)
                _show(prompt.output or prompt.prompt)
            else:
                _show(prompt.output)
            self._session, self._heard_at, self._is_prompting = prompt.session, time.monotonic(), True
            return self._next_line(fd)

    def leave(self, session: str, output: str) -> None:
        """End the session's turn, and show its last output."""
        if self.ask_creator:
            self.ask_creator("debug_leave", session, output)
            return
        with self._lock:
            if session == self._session:
                self._end_prompt()
                _show(output)
                self._session = ""

    def is_exhausted(self) -> bool:
        """Whether the input has ended, and the debugger has dealt with all of it."""
        with self._lock:
            fd = self._input_fd()
            if fd is not None:
                self._read(fd)
            has_ended = fd is None or (self._at_end and not self._input)
            return has_ended and (self._is_prompting or not self._is_taken())

    def _is_taken(self) -> bool:
        return bool(self._session) and time.monotonic() - self._heard_at < _TURN_S

    def _end_prompt(self) -> None:
        if self._is_prompting:
            self._is_prompting = False
            _show("\n")

    def _input_fd(self) -> int | None:
        try:
            fd = sys.stdin.fileno()
        except (AttributeError, OSError, ValueError):  # The stream is closed, or is a test runner's stand-in.
            return None
        if not os.isatty(fd):  # A program's piped input is its own data.
            return fd if self.is_dedicated else None
        try:
            return fd if os.tcgetpgrp(fd) == os.getpgrp() else None  # Reading would stop a program in the background.
        except OSError:  # The terminal does not control this process, so it has no background.
            return fd

    def _read(self, fd: int) -> None:
        poller = select.poll()
        poller.register(fd, select.POLLIN)
        if b"\n" not in self._input and not self._at_end and poller.poll(0):
            try:
                data = os.read(fd, 4096)
            except BlockingIOError:
                return
            except OSError:  # The terminal has been hung up.
                data = b""
            self._input += data
            self._at_end = not data

    def _next_line(self, fd: int) -> Reply:
        self._read(fd)
        if b"\n" in self._input or (self._at_end and self._input):
            line, _, self._input = self._input.partition(b"\n")
            self._is_prompting = False
            return Reply("typed", line.decode(sys.stdin.encoding or "utf-8", "replace") + "\n")
        if self._at_end and not self.is_dedicated:
            self._at_end = self._is_prompting = False  # A terminal can be read again after Ctrl-D.
            return Reply("typed")
        return Reply("shown")


def _show(text: str) -> None:
    """Write to stdout as pdb does, unless only stderr leads to the person."""
    if text:
        write(sys.stderr if os.isatty(2) and not os.isatty(1) else sys.stdout, text)


terminal = DebuggerTerminal()
os.register_at_fork(after_in_child=lambda: DebuggerTerminal.__init__(terminal))
