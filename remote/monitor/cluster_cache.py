"""The monitor's picture of the cluster, kept up at little cost to the master."""

from __future__ import annotations

import threading
import time
from itertools import islice

import msgspec

from remote.monitor.history import UsageHistory
from remote.monitor.master_connection import CachedAnswer, MasterConnection
from remote.protocol import messages as m
from remote.protocol.status import ClusterView, JobView

QUEUED_LISTED = 5000
ENDED_LISTED = 10_000
_FIRST_LOOK = 50


class ClusterCache:
    def __init__(self, source: MasterConnection, history: UsageHistory) -> None:
        self.source, self.history = source, history
        self.listing = CachedAnswer(self._listing)
        """With every running job, the head of the queue, and the latest jobs that ended."""
        self.status = CachedAnswer(lambda: self._ask(m.FULL_STATUS))
        self._ended: dict[str, JobView] = {}
        """Newest first."""
        self._latest_rerun: str | None = None
        self._lock = threading.Lock()

    def glance(self) -> None:
        """Keep the history going, and the keys fresh for a time when the master is down."""
        self.source.refresh_viewers()
        self._ask(m.GetStatus(queued=0, ended=0, running=0))

    def _ask(self, query: m.GetStatus) -> ClusterView:
        with self._lock:  # an older view, seen after a newer one, would make a new worker look dead
            view = self.source.ask(query, m.Status).cluster
            self.history.observe(view, time.time())
        return view

    def _listing(self) -> ClusterView:
        """Only a rerun changes an ended job, so otherwise they are fetched only back to one that is known."""
        for count in (_FIRST_LOOK, 20 * _FIRST_LOOK, ENDED_LISTED):
            view = self._ask(m.GetStatus(queued=QUEUED_LISTED, ended=count))
            fresh = {job.id: job for job in view.jobs if not job.is_live}
            if view.latest_rerun != self._latest_rerun:
                self._ended, self._latest_rerun = {}, view.latest_rerun
            if len(fresh) < count or next(reversed(fresh)) in self._ended:
                break
        live = [job for job in view.jobs if job.is_live]
        remembered = sum(view.job_counts.values()) - view.job_counts["queued"] - view.job_counts["running"]
        older = {job.id: job for job in self._ended.values() if job.id not in fresh}
        self._ended = dict(islice((fresh | older).items(), min(remembered, ENDED_LISTED)))
        return msgspec.structs.replace(view, jobs=[*live, *self._ended.values()])
