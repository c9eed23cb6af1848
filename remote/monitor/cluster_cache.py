"""The monitor's copy of the cluster's status, which is kept current at little cost to the master."""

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
_FIRST_ENDED_COUNT = 50


class ClusterCache:
    def __init__(self, master: MasterConnection, history: UsageHistory) -> None:
        self.master, self.history = master, history
        self.listing = CachedAnswer(self._listing)  # Has the running jobs, the queue's head, and recent ended jobs.
        self.status = CachedAnswer(lambda: self._ask(m.FULL_STATUS))
        self._ended: dict[str, JobView] = {}  # The newest job comes first.
        self._latest_rerun: str | None = None
        self._lock = threading.Lock()

    def poll(self) -> None:
        """Add a sample to the history, and refresh the keys, which are needed if the master goes down."""
        self.master.refresh_viewers()
        self._ask(m.GetStatus(queued=0, ended=0, running=0))

    def _ask(self, query: m.GetStatus) -> ClusterView:
        with self._lock:  # If the history saw an older view after a newer one, a new worker would look dead.
            view = self.master.ask(query, m.Status).cluster
            self.history.observe(view, time.time())
        return view

    def _listing(self) -> ClusterView:
        """Fetch the jobs. Only a rerun changes an ended job, so ended jobs are fetched back to a known one only."""
        for count in (_FIRST_ENDED_COUNT, 20 * _FIRST_ENDED_COUNT, ENDED_LISTED):
            view = self._ask(m.GetStatus(queued=QUEUED_LISTED, ended=count, functions=True))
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
