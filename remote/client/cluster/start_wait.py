"""A creator's wait for its actor's first attempt: telling the user why it takes long, and giving up."""

from __future__ import annotations

from remote.client.cluster import actions as a
from remote.client.cluster.attachment import Attachment
from remote.exceptions import ClusterError
from remote.protocol import messages as m
from remote.protocol.records import JobSpec, Place, Route
from remote.resources import format_duration

_FIRST_WARNING_S = 3.0
_NEXT_WARNING_S = 60.0
_MARGIN_S = 0.5
"""The master keeps `start_timeout` itself, and can say why there was no room. This lets its message come first."""


class StartWait:
    def __init__(self, master: Attachment, spec: JobSpec) -> None:
        self._master, self._spec = master, spec
        self._waited_s = 0.0
        self._warn_at_s = _FIRST_WARNING_S

    @property
    def is_overdue(self) -> bool:
        return self._waited_s > self._spec.start_timeout_s + _MARGIN_S

    def tick(self, elapsed_s: float, is_awaited: bool) -> None:
        """`is_awaited` is false while the wait holds nobody up, as for a pool that has other actors."""
        self._waited_s += elapsed_s
        if self._waited_s < self._warn_at_s:
            return
        self._warn_at_s += _NEXT_WARNING_S if is_awaited else _FIRST_WARNING_S
        # One actor speaks for all that wait together, since each explanation costs the master a pass over its queue.
        if not is_awaited or self._master.warned_s < _FIRST_WARNING_S:
            return
        self._master.warned_s = 0.0
        if self._master.is_present:
            self._master.tell(m.Explain(self._spec.id), self._explained)
        else:
            self._warn(f"the master at {self._master.address} is absent")

    def _explained(self, answer: m.Message | ClusterError) -> None:
        if not isinstance(answer, m.Explanation):
            return
        if answer.job.state == "queued":
            self._warn(f"it {answer.job.reason}")
        elif answer.job.state == "running" and answer.holder and self._spec.packages:
            # The actor has no route until its packages are installed, and their progress is in its output.
            route = Route(answer.job.attempts, answer.holder, Place(pid=0))
            self._master.actions.append((self._spec.id, a.WatchAttempt(route)))

    def _warn(self, reason: str) -> None:
        spec, waited = self._spec, format_duration(round(self._waited_s))
        self._master.actions.append((spec.id, a.Notify(f"{spec.label} ({spec.id}) has waited {waited}: {reason}")))
