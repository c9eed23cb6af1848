"""An actor's questions to a caller, usually its creator. The client's `question_handler.py` answers them."""

from __future__ import annotations

import itertools
import math
import sys
import time
from collections.abc import Callable
from typing import Any

from remote.calls import stream as s
from remote.calls.pickling import values
from remote.job.actor.call_server import CallServer
from remote.job.actor.caller import Caller
from remote.resources import format_duration

_GIVE_UP_POLL_S = 0.1


class Absent(Exception):
    """The caller is not connected."""


class Questions:
    def __init__(self, call_server: CallServer) -> None:
        self._call_server, self._numbers = call_server, itertools.count()
        self.creator = ""
        """The name of the creator's connections."""
        self.shows_logs = True
        self._creator_timeout_s: float | None = None

    def depend_on_creator(self, timeout_s: float) -> None:
        """Have questions wait for a creator that is not connected. It is alive, or the master would end this actor.

        Other callers must not hang meanwhile, so their calls fail each time that the wait has lasted `timeout_s`.
        """
        self._creator_timeout_s = timeout_s

    def await_creator(self, timeout_s: float) -> None:
        self._call_server.caller_named(self.creator, time.monotonic() + timeout_s)

    @property
    def debugger(self) -> Caller | None:
        """The `xparl debug` that is attached, if one is."""
        caller = self._call_server.debugger
        return None if caller is None or caller.gone else caller

    def possible_terminals(self) -> list[Caller]:
        """Return the callers that may have a terminal for the debugger, with the one that should get it first."""
        server = self._call_server
        callers = [self.debugger, *server.callers_being_served(), server.caller_named(self.creator)]
        return [caller for caller in dict.fromkeys(callers) if caller and not caller.gone]

    def ask(self, question: str, *args: Any, of: Caller | None = None, give_up: Callable[[], bool] = bool) -> Any:
        """Ask `of`, or else the creator, and return the answer. Raises `Absent`, or the error that the caller met.

        A caller that has not answered by the time that `give_up()` is true counts as absent. A creator on which the
        actor depends is asked again if its connection breaks, so a question to it must be safe to repeat.
        """
        record = None
        while record is None:
            caller = of or self._connected_creator(give_up)
            if caller:
                record = self._call_server.ask(caller, f"{question} {next(self._numbers)}", values.dump(args), give_up)
            if record is None and (of or self._creator_timeout_s is None or give_up()):
                raise Absent("the program that made this actor is not connected")
        answer, error = values.load(record.body, record.buffers)
        if error:
            raise error
        return answer

    def ask_if_connected(self, question: str, *args: Any) -> Any:
        """Ask the creator, but raise `Absent` rather than wait for it to connect."""
        if caller := self._call_server.caller_named(self.creator):
            return self.ask(question, *args, of=caller)
        raise Absent("the program that made this actor is not connected")

    def _connected_creator(self, give_up: Callable[[], bool]) -> Caller | None:
        server, timeout_s = self._call_server, self._creator_timeout_s
        caller, deadline = server.caller_named(self.creator), time.monotonic() + (timeout_s or math.inf)
        while not (caller or timeout_s is None or give_up()):
            caller = server.caller_named(self.creator, time.monotonic() + _GIVE_UP_POLL_S)
            if not caller and time.monotonic() > deadline:
                deadline = time.monotonic() + timeout_s
                server.reject_waiting_callers(
                    f"it needs the program that made it, which has not been connected for {format_duration(timeout_s)}",
                    but_not=self.creator,
                )
        return caller

    def tell(self, question: str, *args: Any, of: Caller | None = None) -> None:
        """Send a question that needs no answer, if the caller is connected."""
        if caller := of or self._call_server.caller_named(self.creator):
            self._call_server.reply(caller, s.pack(s.QUESTION, 0, question, *values.dump(args)), now=True)

    def say(self, text: str, to: Caller | None = None) -> None:
        """Write to the log, and reach the user even if the log is not shown. `text` completes "This actor ..."."""
        print(f"xparl: this actor {text}", file=sys.stderr)
        if (to and to.name != self.creator) or not self.shows_logs:
            self.tell("say", text, of=to)
