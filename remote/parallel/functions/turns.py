"""Find out whether another user's turn has come for the resources that a program's functions hold.

The master knows processes and not calls, so a long queue of calls would keep its processes from everybody else. The
dispatcher therefore asks who is next. While that is another user it ends processes between their calls, twice as many
each time, and asks for none. Once it has none left it joins the queue again, where the master decides.
"""

from __future__ import annotations

from collections.abc import Iterable
from itertools import islice

from remote.client.core import ClientCore
from remote.exceptions import ClusterError
from remote.protocol import limits
from remote.protocol import messages as m
from remote.resources import Resources

_PERIOD_S = 1.0
_PASSED_OVER_S = 60.0
"""A job that still waits after it was left all our resources waits for something else, and is ignored this long."""


class Turns:
    """Only the dispatcher's thread uses it, except that the I/O thread stores the master's answer."""

    def __init__(self, client: ClientCore, held: Resources, now: float) -> None:
        self._client, self._held = client, held
        self._ask_at = now + _PERIOD_S
        self._asking = False
        self._answer: m.Message | ClusterError | None = None
        self._passed_over: dict[str, float] = {}
        self._step = 0
        self.waiting: list[str] = []
        """The jobs whose turn it is."""
        self.owed = 0
        """How many processes are to end as soon as they are between calls."""
        self.has_given_all = False
        """All the processes were given up, and none has been granted since."""
        self.others_run = False
        """Other users have running jobs."""

    def update(self, now: float, workers: Iterable[str]) -> list[str]:
        """Take in the master's answer if it has come, and ask again when that is due.

        `workers` are those that run the processes. Returns those of them that the answer names as draining.
        """
        draining = []
        if answer := self._answer:
            self._answer, self._asking, self._ask_at = None, False, now + _PERIOD_S
            if isinstance(answer, m.Turn):
                self._read(answer, now)
                draining = answer.draining
        if not self._client.is_master_present:  # nobody can be granted what is given up
            self.resume()
        elif now >= self._ask_at and not (self._asking or self._client.embedded):
            self._asking, cluster = True, self._client.cluster
            question = m.GetTurn(list(islice(set(workers), limits.JOBS_PER_MESSAGE)))
            cluster.post(cluster.apply, cluster.state.ask, question, self._on_answer)
        return draining

    def resume(self) -> None:
        self.waiting, self.owed, self._step = [], 0, 0

    def note_all_given(self, now: float) -> None:
        self._passed_over.update(dict.fromkeys(self.waiting, now + _PASSED_OVER_S))
        self.has_given_all = True
        self.resume()

    def _on_answer(self, answer: m.Message | ClusterError) -> None:
        self._answer = answer

    def _read(self, turn: m.Turn, now: float) -> None:
        self._ask_at, self.others_run = now + turn.ask_again_s, turn.others_run
        self._passed_over = {job: until for job, until in self._passed_over.items() if until > now}
        jobs = [job for job, wanted in turn.requests.items() if _could_use(wanted, self._held, turn.free_cpu)]
        self.waiting = [job for job in jobs if job not in self._passed_over]
        if not self.waiting:
            self.resume()
        elif not self.owed:
            self.owed = self._step = max(1, 2 * self._step)


def _could_use(wanted: Resources, held: Resources, free_cpu: int) -> bool:
    """Whether a waiting job could use what `held` books."""
    if (wanted.priority == "low") != (held.priority == "low"):  # A low job waits for others, and is preempted by them.
        return False
    return bool(held.cpu and wanted.cpu > free_cpu) or wanted.wants_gpu == held.wants_gpu
