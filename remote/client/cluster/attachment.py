"""A client's connection to the master: attaching, noticing that the master is absent, and asking until it answers."""

from __future__ import annotations

import math
from collections import deque

from msgspec.structs import replace

from remote.client.cluster import actions as a
from remote.exceptions import ClusterError
from remote.protocol import limits
from remote.protocol import messages as m
from remote.protocol.records import Settings
from remote.transport.backoff import LONGEST_DELAY_S, Backoff

_PING_S = 1.0
"""A master that is needed and has said nothing for this long is asked for a sign of life."""
_ABSENT_S = 4.0
"""After this long it counts as absent. The kernel keeps a frozen master's connection open, as ssh does a dead one's."""


class Attachment:
    """`actions` is shared with the actors' state machines. Each action is paired with its actor's id, or with ""."""

    def __init__(self, address: str, attach: m.Attach) -> None:
        self.address, self._attach = address, attach
        self._backoff = Backoff()
        self.actions: deque[tuple[str, a.ClientAction | a.ActorAction]] = deque()
        self.settings = Settings()
        self.welcome: m.Welcome | None = None
        self.attached = False
        self.warned_s = math.inf
        """How long ago the user was last told why an actor waits."""
        self._silent_s = 0.0
        self._pinged = False
        self._questions: dict[a.OnAnswer, m.Message] = {}
        """The questions that are repeated on each new connection until they are answered."""
        self.ended: deque[str] = deque(maxlen=limits.JOBS_PER_MESSAGE)
        """The latest actors that this client has finished with, and that the master has said are over."""

    @property
    def is_present(self) -> bool:
        return self.attached and self._silent_s <= _ABSENT_S

    def tell(self, message: m.Message, on_answer: a.OnAnswer | None = None) -> None:
        """The message is lost if the master is away, so the sender must say it again once it is attached."""
        if self.attached:
            self.actions.append(("", a.TellMaster(message, on_answer)))

    def ask(self, question: m.Message, on_answer: a.OnAnswer) -> None:
        """Put a question that is safe to repeat. `on_answer` gets an error only if the master has gone for good."""

        def answered(answer: m.Message | ClusterError) -> None:
            if not isinstance(answer, ClusterError) and on_answer in self._questions:
                del self._questions[on_answer]
                on_answer(answer)

        self._questions[on_answer] = question
        self.tell(question, answered)

    def withdraw(self, on_answer: a.OnAnswer) -> None:
        self._questions.pop(on_answer, None)

    def dial(self) -> None:
        self.attached = False
        self.actions.append(("", a.DialMaster(self._backoff.next_delay_s() if self._attach.epoch else 0.0)))

    def greet(self, on_answer: a.OnAnswer) -> None:
        self._attach = replace(self._attach, epoch=self._attach.epoch + 1)
        self.actions.append(("", a.TellMaster(self._attach, on_answer)))

    def welcomed(self, welcome: m.Welcome) -> None:
        assumed, self.settings = self.settings, welcome.settings
        if self.welcome is None and assumed.client_timeout_s != welcome.settings.client_timeout_s:
            # A connection's timeout is fixed when it is made, and the client has no job yet that it could lose.
            self.actions.append(("", a.DialMaster(0.0)))
            return
        self.welcome, self.attached = welcome, True
        self._silent_s, self._pinged = 0.0, False
        # A restarted master waits one client timeout for the client, so several attempts must fit into that.
        self._backoff = Backoff(min(LONGEST_DELAY_S, self.settings.client_timeout_s / 8))
        self.actions.append(("", a.LearnCluster(welcome)))

    def repeat_requests(self) -> None:
        if self.ended:  # a master that has lost its last records in a power cut would run these actors again
            self.tell(m.CancelJobs(list(self.ended)))
        for on_answer, question in list(self._questions.items()):
            self.ask(question, on_answer)

    def count_silence(self, elapsed_s: float, is_needed: bool) -> bool:
        """Returns whether the client waits for the master.

        The client never hangs up on a silent master, since the master would take that for its death when it woke.
        """
        if self.attached and not (is_needed or self._pinged):
            self._silent_s = 0.0
            return False
        self._silent_s += elapsed_s
        if self.attached and not self._pinged and self._silent_s >= _PING_S:
            self._pinged = True
            self.tell(m.Hello(), self._heard)
        return True

    def _heard(self, _: m.Message | ClusterError) -> None:
        self._silent_s, self._pinged = 0.0, False

    def give_up(self, why: str) -> None:
        self.attached = False
        self.actions.append(("", a.HangUpOnMaster()))
        while self._questions:
            on_answer, _ = self._questions.popitem()
            on_answer(ClusterError(why))
