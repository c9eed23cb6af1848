"""Workers, as the master sees them: joining, returning, falling silent and leaving."""

import math
from collections.abc import Iterable
from itertools import islice

from msgspec.structs import replace

from remote.master.scheduling.worker_capacity import is_on
from remote.master.state.accounts import Requester
from remote.master.state.cluster_state import ClusterState
from remote.master.state.long_tasks import STEP, Steps
from remote.master.state.members import WorkerEntry
from remote.protocol import messages as m
from remote.protocol.error_codes import Refusal
from remote.protocol.records import Gpu, WorkerLoad, WorkerSpec
from remote.resources import format_duration
from remote.transport.listener import Peer

_RECOVERY_FACTOR = 3
"""A worker gets this many timeouts to find a restarted master, or to end the jobs that were given up on."""
HEARTBEATS_PER_S = 1000
"""Workers skip heartbeats to keep their total below this, but send at least two in each timeout."""


class WorkerService:
    def __init__(self, state: ClusterState) -> None:
        self._journal, self._settings, self._manager = state.journal, state.settings, state.manager
        self._accounts, self._jobs, self._workers = state.accounts, state.jobs, state.workers
        self.by_peer: dict[Peer, WorkerEntry] = {}
        self._gpu_owners: dict[tuple[str, str], WorkerEntry] = {}
        self._long_tasks = state.long_tasks
        self._expire_at = 0.0
        """No worker times out before this time, so a tick need not look at each of them."""
        self._heartbeat_s = state.settings.heartbeat_s
        timeout_s = min(state.settings.worker_timeout_s, state.settings.client_timeout_s)  # They vouch for clients too.
        self._most_skips = max(int(timeout_s / 2 / self._heartbeat_s) - 1, 0)

    def recover(self, stored: list[WorkerSpec]) -> None:
        for spec in stored:
            self._await_return(self._add(spec))

    def register(self, peer: Peer, caller: Requester, message: m.Register) -> m.Message | None:
        spec = message.spec
        worker = self._workers.get(spec.id)
        if caller.job or self.by_peer.get(peer, worker) is not worker or (worker and worker.spec != spec):
            raise Refusal("forbidden", "this connection cannot register that worker")
        if worker and message.epoch <= worker.epoch:
            return None  # A later registration has overtaken this one.
        if stale := self._stale_attempts(worker, message):
            if worker:
                self._await_return(worker)
            return m.Purge(stale)
        if worker is None:
            self._claim_gpus(spec)
            worker = self._add(spec)
            self._journal.save("workers", spec.id, spec)
            self._journal.note("joined", spec.id, f"a worker joined from {spec.hostname}")
        self._mark_away(worker)
        if worker.epoch < 0:  # The worker is new to this master, so only the worker knows whether it is draining.
            worker.draining = message.draining
        elif worker.draining != message.draining:
            self._journal.send(peer, m.Drain(spec.id, worker.draining))
        worker.peer, worker.epoch, worker.user, worker.used_at = peer, message.epoch, caller.user, self._journal.now
        self.by_peer[peer] = worker
        self.heard(worker, message.load)
        self._expire_at = min(self._expire_at, _next_timeout(worker))
        self._journal.send(peer, m.Registered(list(self._accounts.principals.values()), self._settings))
        self._jobs.reconcile(worker, message.reports)
        return None

    def heard(self, worker: WorkerEntry, load: WorkerLoad | None = None) -> None:
        self._set_deadline(worker, self._journal.now + self._settings.worker_timeout_s)
        if load:
            worker.load = load
            self._update(worker)

    def hear_heartbeat(self, worker: WorkerEntry, message: m.Heartbeat) -> None:
        self.heard(worker, message.load)
        skips = min(int((len(self._workers) - 1) / self._heartbeat_s / HEARTBEATS_PER_S), self._most_skips)
        if skips != message.skips:
            self._journal.send(worker.peer, m.SkipHeartbeats(skips))

    def hear_backup_heartbeat(self, caller: Requester, message: m.Heartbeat) -> None:
        """Keep a stalled worker. A restarted master cannot check the user until the worker itself has returned."""
        worker = self._workers.get(message.backup_for)
        if worker is None or caller.job or (worker.epoch >= 0 and worker.user != caller.user):
            raise Refusal("forbidden", "this connection cannot speak for that worker")
        deadline = worker.deadline
        self.heard(worker, message.load if worker.peer else None)
        worker.deadline = max(worker.deadline, deadline)

    def drain(self, caller: Requester, message: m.Drain) -> m.Workers:
        named = self._named(message.worker)
        for worker in named:
            if not caller.may_touch(worker.user):
                text = f"only the cluster's owner, or whoever added worker {worker.spec.id}, can do that"
                raise Refusal("forbidden", text)
        for worker in named:
            if worker.epoch < 0:
                text = f"worker {worker.spec.id} has not yet returned to this master; try again in a moment"
                raise Refusal("unavailable", text)
        for worker in named:
            if worker.draining != message.draining:
                worker.draining = message.draining
                self._journal.send(worker.peer, m.Drain(worker.spec.id, message.draining))
                kind, text = ("draining", "is draining") if worker.draining else ("resumed", "takes jobs again")
                self._journal.note(kind, worker.spec.id, f"the worker on {worker.spec.hostname} {text}")
                self._jobs.stop_waiting_for(worker.spec.id)
                if worker.peer:
                    self._update(worker)
        return m.Workers([worker.spec for worker in named])

    def offer(self, message: m.Launchable) -> m.Demand:
        self._jobs.schedule()
        shape, left_s = replace(message.shape, ends_at=None), self._left_s(message.shape)
        return m.Demand(self._manager.offer_workers(shape, message.count, left_s, self._journal.now))

    def disconnect(self, peer: Peer, deadline: float) -> None:
        if worker := self.by_peer.get(peer):
            self._mark_away(worker)
            self._set_deadline(worker, min(worker.deadline, deadline))

    def expire(self) -> None:
        now = self._journal.now
        if now < self._expire_at:
            return
        due = (worker for worker in self._workers.values() if _next_timeout(worker) <= now)
        for worker in list(islice(due, STEP)):  # Any others follow at the next tick.
            if worker.deadline <= now:
                silent = f"was silent for {format_duration(self._settings.worker_timeout_s)}"
                self.lose(worker, silent if worker.peer else "went away")
            else:
                self._dismiss_if_idle(worker)
        self._expire_at = min(map(_next_timeout, self._workers.values()), default=math.inf)

    def _dismiss_if_idle(self, worker: WorkerEntry) -> None:
        if self._manager.is_idle(worker.spec.id):
            why = f"left after {format_duration(worker.spec.idle_timeout_s)} without a job"
            self._journal.send(worker.peer, m.Dismiss(why))
            if not worker.load.values:
                self.lose(worker, why, planned=True)
                return
            worker.draining = True  # It says when it has handed its values over, which may need the master's relay.
            self._update(worker)
        worker.used_at = self._journal.now

    def tell_principals(self) -> None:
        """Tell the workers of a change of tokens, and drop any worker whose own token is gone."""
        for peer in [peer for peer in self.by_peer if not self._accounts.identify(peer.key)]:
            self._journal.send(peer, m.REVOKED)
            self.lose(self.by_peer[peer], "had its token revoked", planned=True)
        self._long_tasks.start(self._send_principals())

    def _send_principals(self) -> Steps:
        peers = list(self.by_peer)
        for first in range(0, len(peers), STEP):
            if first:
                yield
            principals = m.Principals(list(self._accounts.principals.values()))
            for peer in peers[first : first + STEP]:
                self._journal.send(peer, principals)

    def lose(self, worker: WorkerEntry, what_happened: str, planned: bool = False) -> None:
        spec = worker.spec
        self._mark_away(worker)
        self._jobs.lose(self._manager.remove_worker(spec.id), f"its worker on {spec.hostname} {what_happened}")
        self._jobs.stop_waiting_for(spec.id)
        del self._workers[spec.id]
        for key in _gpu_keys(spec, spec.gpus):
            if self._gpu_owners.get(key) is worker:
                del self._gpu_owners[key]
        self._journal.save("workers", spec.id, None)
        self._journal.note("left" if planned else "lost", spec.id, f"the worker on {spec.hostname} {what_happened}")

    def _named(self, text: str) -> list[WorkerEntry]:
        workers = list(self._workers.values()) if text else []
        on_host = [worker for worker in workers if is_on(worker.spec, text)]
        if on_host:
            return on_host
        by_id = [worker for worker in workers if worker.spec.id.startswith(text)]
        if len(by_id) != 1:
            problem = "starts the ids of several workers" if by_id else "is neither a worker's id nor its host"
            raise Refusal("invalid" if by_id else "not_found", f"{text!r} {problem}. `xparl status` lists them")
        return by_id

    def _update(self, worker: WorkerEntry) -> None:
        closed = "is draining" if worker.draining else worker.load.trouble
        self._manager.update_worker(worker.spec.id, closed, worker.load.gpus, self._left_s(worker.spec))
        if worker.spec.ends_at is not None:
            self._jobs.stop_waiting_for(worker.spec.id, only_in_vain=True)

    def _left_s(self, spec: WorkerSpec) -> float:
        return math.inf if spec.ends_at is None else spec.ends_at - self._journal.wall

    def _stale_attempts(self, worker: WorkerEntry | None, message: m.Register) -> list[tuple[str, int]]:
        """Return the attempts that still hold resources on the worker, although the master has given up on them."""
        return [
            (report.job, report.attempt)
            for report in message.reports
            if not report.gone and not (worker and self._jobs.is_current(worker, report))
        ]

    def _claim_gpus(self, spec: WorkerSpec) -> None:
        if len({gpu.uuid for gpu in spec.gpus}) < len(spec.gpus):
            raise Refusal("invalid", "the worker names a GPU twice")
        for gpu in spec.gpus:
            for other in map(self._gpu_owners.get, _gpu_keys(spec, [gpu])):
                if other and other.peer:
                    text = f"GPU {gpu.index} of {spec.hostname} is already offered by worker {other.spec.id}"
                    raise Refusal("conflict", text)
        for key in _gpu_keys(spec, spec.gpus):
            if other := self._gpu_owners.get(key):
                self.lose(other, "was replaced by a new worker with the same GPUs")

    def _add(self, spec: WorkerSpec) -> WorkerEntry:
        self._workers[spec.id] = worker = WorkerEntry(spec, self._journal.now)
        self._gpu_owners.update(dict.fromkeys(_gpu_keys(spec, spec.gpus), worker))
        self._manager.add_worker(spec)
        return worker

    def _await_return(self, worker: WorkerEntry) -> None:
        self._mark_away(worker)
        self._set_deadline(worker, self._journal.now + _RECOVERY_FACTOR * self._settings.worker_timeout_s)

    def _set_deadline(self, worker: WorkerEntry, deadline: float) -> None:
        worker.deadline, self._expire_at = deadline, min(self._expire_at, deadline)

    def _mark_away(self, worker: WorkerEntry) -> None:
        if worker.peer:
            del self.by_peer[worker.peer]
            worker.peer = None
        self._manager.update_worker(worker.spec.id, "is away, and may return")


def _next_timeout(worker: WorkerEntry) -> float:
    if worker.peer and worker.spec.idle_timeout_s:
        return min(worker.deadline, worker.used_at + worker.spec.idle_timeout_s)
    return worker.deadline


def _gpu_keys(spec: WorkerSpec, gpus: Iterable[Gpu]) -> list[tuple[str, str]]:
    """Name each GPU by hostname, which outlasts a reboot, and by boot id, which a machine's containers share."""
    boot_id = spec.machine.partition("/")[0]
    return [(machine, gpu.uuid) for gpu in gpus for machine in (spec.hostname, boot_id or spec.hostname)]
