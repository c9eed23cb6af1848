"""The connection on which the master tells a command that its jobs have changed."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterable

from remote.access.find_master import Access
from remote.exceptions import ClusterError
from remote.protocol import limits
from remote.protocol import messages as m
from remote.protocol.records import JobState
from remote.transport.connection import Connection, TransportError
from remote.transport.event_loop import EventLoop
from remote.transport.session import expect, master_target
from remote.transport.sockets import new_context

_ANSWER_TIMEOUT_S = 5.0
_PING_S = 2.0
"""How often the master is asked for a sign of life. The kernel keeps a frozen master's connection open."""
_LONGEST_STEP_S = 0.5


class MasterSilent(TransportError):
    """The connection is open, but the master has left a question unanswered for some seconds."""


class JobUpdates:
    """Each job is followed until it ends. After an error or `close`, the next `wait` connects and follows them anew."""

    def __init__(self, access: Access) -> None:
        self._access, self._peer = access, f"the master at {access.address}"
        self._followed: set[str] = set()
        self._unsent: list[str] = []
        self._states: dict[str, JobState] = {}
        self._connection: Connection | None = None
        self._cleanup = contextlib.ExitStack()
        self._pinged_at, self._awaits_answer = 0.0, False

    def follow(self, ids: Iterable[str]) -> None:
        new = set(ids) - self._followed
        self._followed |= new
        self._unsent += new

    def wait(self, timeout_s: float) -> dict[str, JobState]:
        """Return the states of the jobs that have changed, as soon as there is one, or else nothing at the timeout.

        A newly followed job counts as changed, unless it still waits for its first attempt.
        """
        deadline = time.monotonic() + timeout_s
        try:
            connection = self._connection or self._connect()
            self._send_unsent(connection)
            while not self._states and time.monotonic() < deadline:
                self._loop.step(min(deadline - time.monotonic(), _LONGEST_STEP_S))
                self._ping(connection)
            count = -1
            while count < len(self._states):  # one step reads only a part of a long run of updates
                count = len(self._states)
                self._loop.step(0)
        except BaseException:  # an interrupt too, since it may have come in the middle of a frame
            self.close()
            raise
        states, self._states = self._states, {}
        return states

    def _connect(self) -> Connection:
        target = master_target(self._access.address.resolved(), self._access.token)
        context = new_context()
        self._cleanup.callback(context.term)
        self._loop = self._cleanup.enter_context(contextlib.closing(EventLoop()))
        self._connection = Connection(self._loop, context, target, self._peer, self._receive, self._receive)
        self._cleanup.callback(self._connection.close)
        self._unsent = list(self._followed)
        self._pinged_at, self._awaits_answer = time.monotonic(), False
        return self._connection

    def _ping(self, connection: Connection) -> None:
        """Ask for a sign of life if one is due, and raise if the last request has gone unanswered."""
        since_s = time.monotonic() - self._pinged_at
        if self._awaits_answer and since_s > _ANSWER_TIMEOUT_S:
            self._loop.step(0)  # The answer may have come while this process was suspended.
            if self._awaits_answer:
                raise MasterSilent(f"{self._peer} does not answer", "unreachable")
        elif not self._awaits_answer and since_s > _PING_S:
            self._pinged_at, self._awaits_answer = time.monotonic(), True
            connection.send(m.Hello(), self._note_answer)

    def _note_answer(self, _: m.Message | ClusterError) -> None:
        self._awaits_answer = False

    def _send_unsent(self, connection: Connection) -> None:
        """Send each piece only when the last is answered, so that the master serves others in between."""
        while piece := self._unsent[: limits.JOBS_PER_MESSAGE]:
            del self._unsent[: len(piece)]
            answers: list[m.Message | ClusterError] = []
            connection.send(m.FollowJobs(piece), answers.append)
            deadline = time.monotonic() + _ANSWER_TIMEOUT_S
            while not answers:
                if time.monotonic() > deadline:
                    raise MasterSilent(f"{self._peer} does not answer", "unreachable")
                self._loop.step(0.5)
            expect(answers[0], m.Done)

    def _receive(self, message: m.Message | ClusterError) -> None:
        """An error or a refusal is raised here, and so comes out of `wait`."""
        update = expect(message, m.JobUpdate)
        self._states[update.job] = update.state
        if update.state not in ("queued", "running"):
            self._followed.discard(update.job)

    def close(self) -> None:
        self._connection = None
        self._cleanup.close()
