from types import SimpleNamespace

import pytest

from remote.monitor.cluster_cache import ClusterCache
from remote.monitor.history import UsageHistory
from remote.protocol import limits
from remote.protocol import messages as m
from remote.protocol.status import ClusterView, Total


class Master:
    """Lists ended jobs as the master does: the newest first, and only so many."""

    def __init__(self):
        self.ended, self.listed, self._ever = [], 0, 0

    def end(self, count):
        fresh = [SimpleNamespace(id=str(self._ever + n), is_live=False) for n in reversed(range(count))]
        self.ended, self._ever = (fresh + self.ended)[: limits.ENDED_JOBS], self._ever + count

    def ask(self, query, kind):
        jobs, none = self.ended[: query.ended], Total(0, 0)
        self.listed += len(jobs)
        counts = {"queued": 0, "running": 0, "failed": len(self.ended)}
        return m.Status(ClusterView("", None, "", none, none, none, [], [], jobs, counts, []))


@pytest.mark.parametrize("bursts", [(0, 1, 49, 50, 51), (999, 1000, 1001), (9999, 3, 20_000, 0)])
def test_the_ended_jobs_are_the_masters_though_known_ones_are_not_fetched_again(bursts):
    master = Master()
    cache = ClusterCache(master, UsageHistory())
    for count in (*bursts, 1):
        master.end(count)
        master.listed = 0
        cache.listing.expire()
        assert cache.listing.get().jobs == master.ended
    assert master.listed <= 50
