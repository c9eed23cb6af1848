"""The real `Cluster` in a process that can die at any point of a commit, over a disk that can fill or lose power."""

import msgspec

from remote.credentials.tokens import public_key
from remote.exceptions import ClusterError
from remote.master.cluster import Cluster
from remote.master.state.accounts import owner_token
from remote.master.state.cluster_state import Identity, StoredState
from remote.master.state.fair_share import UserUsage
from remote.master.state.job import Job
from remote.protocol.records import Principal, WorkerSpec
from remote.transport.listener import Peer
from tests.simulation.network import Node, Violation

_TICK_S = 0.2
_IDENTITY = Identity(bytes(range(32)), "owner")
_KEY = public_key(owner_token(_IDENTITY.secret).secret)
_KINDS = {"principals": Principal, "workers": WorkerSpec, "jobs": Job, "usage": UserUsage}


class Disk:
    def __init__(self):
        self.full = False
        self.forgotten_jobs = set()
        """Those with a record that was committed, and then lost to a power cut."""
        self._commits = []
        self._synced = 1
        """The first commit holds the owner's token, which the real store syncs."""

    def commit(self, writes, synced):
        if self.full:
            raise ClusterError("the disk is full")
        self._commits.append({key: record and msgspec.msgpack.encode(record) for key, record in writes.items()})
        if synced:
            self._synced = len(self._commits)

    def lose_power(self, commits):
        for _ in range(min(commits, len(self._commits) - self._synced)):
            self.forgotten_jobs.update(key for table, key in self._commits.pop() if table == "jobs")

    def load(self):
        rows = {key: record for commit in self._commits for key, record in commit.items()}
        tables = {table: [] for table in _KINDS}
        for (table, _), record in rows.items():
            if record:
                tables[table].append(msgspec.msgpack.decode(record, type=_KINDS[table]))
        return StoredState(**tables)


class Master(Node):
    def __init__(self, world):
        super().__init__(world)
        self.cluster = Cluster(_IDENTITY, world.settings, world.disk.load(), (), self.clock.now)
        self.doom = None
        """Whether to die just "before" or just "after" the next commit."""
        self._peers, self._routes = {}, {}
        self._settling = False
        self._ticked_at = self.clock.now
        self._tick()

    def accept(self, end):
        secret = end.other.node.secret
        self._peers[end] = peer = Peer(str(len(self._peers)).encode(), public_key(secret) if secret else _KEY)
        self._routes[peer] = end

    def on_message(self, end, ref, message):
        self.cluster.handle(self._peers[end], ref, message, self.clock.now)
        if self.clock.steps % 8 == 0:  # the real master checks here, after a request has failed
            self.cluster.validate()
        if not self._settling:  # what arrives meanwhile joins the batch
            self._settling = True
            self.later(self.clock.between(0, 0.01), self._settle)

    def on_close(self, end):
        self.cluster.disconnect(self._peers[end])

    def _tick(self):
        self.later(_TICK_S, self._tick)
        before, self._ticked_at = self._ticked_at, self.clock.now
        self.cluster.tick(self.clock.now - before, self.clock.now)
        self._settle()

    def _settle(self):
        self._settling = False
        before = set(self.cluster.jobs.running)
        sends = self.cluster.settle(self._commit)
        for job, record in self.cluster.jobs.running.items():
            if job not in before and self.cluster.workers[record.grant.worker].draining:
                raise Violation(f"granted on a draining worker: {job}")
            if job not in before:
                self.world.check_grant(record)
        self.cluster.validate()
        for peer, message, ref in sends if self.alive else ():
            if self._routes[peer] in self.ends:
                self._routes[peer].send(message, ref)

    def _commit(self, writes):
        if self.doom != "before":
            self.world.disk.commit(writes, self.cluster.must_sync)
        if self.doom:
            self.world.crash_master()
