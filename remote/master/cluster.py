"""The master's decisions. A message or the passing of time goes in; records and messages come out of `flush`.

Connections deliver in order or break. After a break the peer says everything anew, so nothing here is ever resent on
a timer, and every handler tolerates hearing the same thing twice.
"""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import NamedTuple

import msgspec

from remote._version import VERSION
from remote.master import views
from remote.master.accounts import Accounts, Caller
from remote.master.job import Job
from remote.master.jobs import Jobs
from remote.master.journal import Journal, Refusal, Sends, Writes
from remote.master.members import Client, Worker
from remote.master.worker_manager import WorkerManager
from remote.resources import format_duration
from remote.wire import credentials, limits
from remote.wire import messages as m
from remote.wire.listener import Peer
from remote.wire.records import Ending, JobSpec, Principal, Settings, WorkerLoad, WorkerSpec

RECONNECT_GRACE_S = 0.5
"""A peer whose connection closed has this long to make a new one."""
LONGEST_STEP_S = 0.5
"""Time in which the master did not run is not held against its peers."""
_RECOVERY_FACTOR = 3
"""A restarted master gives workers this many timeouts to find it again."""


class Identity(NamedTuple):
    secret: bytes
    owner: str
    address: str = ""
    machine: str = ""


class Stored(NamedTuple):
    principals: list[Principal]
    workers: list[WorkerSpec]
    jobs: list[Job]


class Cluster:
    def __init__(
        self, identity: Identity, settings: Settings, stored: Stored, blobs: Container[str], wall: float
    ) -> None:
        self.identity, self.settings, self._blobs = identity, settings, blobs
        self.journal = Journal(wall)
        self.manager = WorkerManager()
        self.accounts = Accounts(identity.secret, identity.owner, stored.principals, self.journal)
        self.workers: dict[str, Worker] = {}
        self.clients: dict[str, Client] = {}
        self.jobs = Jobs(self.journal, self.manager, self.accounts, self.workers)
        self.trouble = ""
        """Why no new job is accepted, such as a full disk."""
        self._worker_at: dict[Peer, Worker] = {}
        self._client_at: dict[Peer, Client] = {}
        self._card_owners: dict[tuple[str, str], Worker] = {}
        self._recover(stored)

    # Entry points

    def handle(self, peer: Peer, ref: int, message: m.Message, wall: float) -> None:
        self.journal.wall = wall
        answer: m.Message | None
        if (caller := self.accounts.identify(peer.key)) is None:
            answer = m.Refused("wrong token: it has been revoked", fatal=True)
        else:
            try:
                answer = self._dispatch(peer, caller, message)
            except Refusal as refusal:
                answer = m.Refused(str(refusal))
        if answer or ref:
            self.journal.send(peer, answer or m.Done(), ref)

    def disconnect(self, peer: Peer) -> None:
        grace = self.journal.now + RECONNECT_GRACE_S
        if worker := self._worker_at.get(peer):
            self._mark_away(worker)
            worker.deadline = min(worker.deadline, grace)
        if client := self._client_at.pop(peer, None):
            client.peer, client.deadline = None, grace

    def tick(self, elapsed_s: float, wall: float) -> None:
        self.journal.wall = wall
        self.journal.now = now = self.journal.now + min(elapsed_s, LONGEST_STEP_S)
        for worker in [worker for worker in self.workers.values() if worker.deadline <= now]:
            silent = f"was silent for {format_duration(self.settings.worker_timeout_s)}"
            self._lose_worker(worker, silent if worker.peer else "went away")
        for client in [client for client in self.clients.values() if not client.peer and client.deadline <= now]:
            self._drop_client(client, "was ended because its client died")
        self.jobs.expire()

    def close(self) -> None:
        self.jobs.end_all("was ended because the cluster was stopped")
        for peer in [*self._worker_at, *self._client_at]:
            self.journal.send(peer, m.Closing())
        for worker in list(self.workers.values()):
            self._lose_worker(worker, "was stopped")

    def flush(self) -> tuple[Writes, Sends]:
        """Store the records before sending the messages."""
        self.jobs.schedule()
        return self.journal.take()

    def validate(self) -> None:
        self.manager.validate()
        held = {job: page.grant for worker in self.workers for job, page in self.manager.book(worker).holdings.items()}
        assert held == {job.spec.id: job.grant for job in self.jobs.running.values()}
        assert self.manager.worker_num == len(self.workers)
        assert all(self.manager.is_waiting(job.spec.id) or job.spec.group for job in self.jobs.queued.values())
        assert all(job.spec.detached or job.cancelled or job.client in self.clients for job in self.jobs.live())
        assert self._worker_at == {worker.peer: worker for worker in self.workers.values() if worker.peer}
        assert self._client_at == {client.peer: client for client in self.clients.values() if client.peer}

    def _dispatch(self, peer: Peer, caller: Caller, message: m.Message) -> m.Message | None:
        kind = type(message)
        if from_worker := _FROM_WORKERS.get(kind):
            worker = self._worker_at.get(peer)
            if worker is None:
                return m.Rejoin()
            worker.deadline = self.journal.now + self.settings.worker_timeout_s
            return from_worker(self, worker, message)
        if caller.role == "worker" and kind not in (m.Hello, m.Register):
            raise Refusal("a worker's token can only be used to join as a worker")
        if from_client := _FROM_CLIENTS.get(kind):
            if peer not in self._client_at:
                raise Refusal("this connection is not attached as a client")
            return from_client(self, self._client_at[peer], caller, message)
        if kind not in _FROM_ANYONE:
            raise Refusal(f"the master takes no {kind.__name__} message")
        return _FROM_ANYONE[kind](self, peer, caller, message)

    def _recover(self, stored: Stored) -> None:
        for spec in stored.workers:
            self._mark_away(self._add_worker(spec, _RECOVERY_FACTOR * self.settings.worker_timeout_s))
        self.jobs.recover(stored.jobs)
        for job in self.jobs.live():
            if job.client not in self.clients:
                client = Client(m.Attach(job.client, 0), job.user, job.program, job.submitted_at, recovered=True)
                client.deadline = self.settings.client_timeout_s
                self.clients[job.client] = client

    # Workers

    def _register(self, peer: Peer, caller: Caller, message: m.Register) -> m.Message | None:
        spec = message.spec
        worker = self.workers.get(spec.id)
        if caller.job or self._worker_at.get(peer, worker) is not worker or (worker and worker.spec != spec):
            raise Refusal("this connection cannot register that worker")
        if worker and message.epoch <= worker.epoch:
            return None  # overtaken by a later registration
        stale = [
            (report.job, report.attempt)
            for report in message.reports
            if not report.gone and not (worker and self.jobs.is_current(worker, report))
        ]
        if stale:
            if worker:
                self._mark_away(worker)
                worker.deadline = self.journal.now + _RECOVERY_FACTOR * self.settings.worker_timeout_s
            return m.Purge(stale)
        if worker is None:
            self._claim_cards(spec)
            worker = self._add_worker(spec, 0)
            self.journal.save("workers", spec.id, spec)
            self.journal.note("joined", spec.id, f"a worker joined from {spec.hostname}")
        self._mark_away(worker)
        worker.peer, worker.epoch = peer, message.epoch
        worker.deadline = self.journal.now + self.settings.worker_timeout_s
        self._worker_at[peer] = worker
        self._note_load(worker, message.load)
        self.journal.send(peer, m.Registered(list(self.accounts.principals.values()), self.settings))
        self.jobs.reconcile(worker, message.reports)
        return None

    def _claim_cards(self, spec: WorkerSpec) -> None:
        if len({card.uuid for card in spec.cards}) < len(spec.cards):
            raise Refusal("the worker names a GPU twice")
        for card in spec.cards:
            if (other := self._card_owners.get((spec.hostname, card.uuid))) and other.peer:
                raise Refusal(f"GPU {card.index} of {spec.hostname} is already offered by worker {other.spec.id}")
        for card in spec.cards:
            if other := self._card_owners.get((spec.hostname, card.uuid)):
                self._lose_worker(other, "was replaced by a new worker with the same cards")

    def _add_worker(self, spec: WorkerSpec, allowance_s: float) -> Worker:
        self.workers[spec.id] = worker = Worker(spec, self.journal.now + allowance_s)
        self._card_owners.update({(spec.hostname, card.uuid): worker for card in spec.cards})
        self.manager.add_worker(spec)
        return worker

    def _mark_away(self, worker: Worker) -> None:
        if worker.peer:
            del self._worker_at[worker.peer]
            worker.peer = None
        self.manager.update_worker(worker.spec.id, "is away, and may return")

    def _lose_worker(self, worker: Worker, what_happened: str) -> None:
        spec = worker.spec
        self._mark_away(worker)
        self.jobs.lose(self.manager.remove_worker(spec.id), f"its worker on {spec.hostname} {what_happened}")
        del self.workers[spec.id]
        for card in spec.cards:
            del self._card_owners[spec.hostname, card.uuid]
        self.journal.save("workers", spec.id, None)
        self.journal.note("lost", spec.id, f"the worker on {spec.hostname} {what_happened}")

    def _note_load(self, worker: Worker, load: WorkerLoad) -> None:
        worker.load = load
        self.manager.update_worker(worker.spec.id, load.trouble, load.cards)

    def _heartbeat(self, worker: Worker, message: m.Heartbeat) -> None:
        if message.load:
            self._note_load(worker, message.load)
        for client in map(self.clients.get, message.clients):
            if client and client.recovered:  # it may be too busy to attach, but its connections show it alive
                client.deadline = self.journal.now + self.settings.client_timeout_s

    def _reported(self, worker: Worker, message: m.Reported) -> None:
        self.jobs.apply(worker, message.report)

    def _leave(self, worker: Worker, message: m.Leave) -> None:
        self._lose_worker(worker, message.why)

    # Clients

    def _attach(self, peer: Peer, caller: Caller, message: m.Attach) -> m.Message:
        client = self.clients.get(message.client)
        if self._client_at.get(peer, client) is not client:
            raise Refusal("this connection is already attached as another client")
        if client is None:
            parent = self.jobs.get(caller.job) if caller.job else None
            client = Client(message, caller.user, parent.program if parent else message.client, self.journal.wall)
            self.clients[message.client] = client
        elif client.user != caller.user or message.epoch < client.greeting.epoch:
            raise Refusal("that client is attached on another connection")
        if client.peer:
            del self._client_at[client.peer]
        client.greeting, client.peer, client.recovered = message, peer, False
        self._client_at[peer] = client
        return self._hello(peer, caller, m.Hello())

    def _detach(self, client: Client, caller: Caller, message: m.Detach) -> None:
        self._drop_client(client, "was ended because its client disconnected")

    def _drop_client(self, client: Client, why: str) -> None:
        self.jobs.unfollow_all(client)
        del self.clients[client.greeting.client]
        if client.peer:
            del self._client_at[client.peer]
        for job in list(self.jobs.by_client.get(client.greeting.client, {}).values()):
            if not job.spec.detached:
                self.jobs.cancel(job, why)

    def _submit(self, client: Client, caller: Caller, message: m.Submit) -> m.Message | None:
        spec = message.spec
        if known := self.jobs.get(spec.id):
            if known.client != client.greeting.client:
                return m.Declined(spec.id, "its id is taken")
            self.jobs.follow(known, client)
            return None
        if refusal := self._objection(spec, client):
            return refusal
        self.jobs.submit(spec, client)
        return None

    def _objection(self, spec: JobSpec, client: Client) -> m.Message | None:
        if spec.name is not None and (other := self.jobs.named(client.user, spec.name)):
            return m.Declined(spec.id, f"the name {spec.name!r} is taken by actor {other.spec.id}", name_taken=True)
        if self.trouble:
            return m.Declined(spec.id, self.trouble)
        if len(self.jobs.queued) >= limits.QUEUED_JOBS:
            return m.Declined(spec.id, f"the queue is at its limit of {limits.QUEUED_JOBS} waiting jobs")
        if len(msgspec.msgpack.encode(spec.env)) + len(spec.cwd) + len(spec.python) > 2 * limits.ENV_BYTES:
            return m.Declined(spec.id, f"its environment is over the limit of {limits.ENV_BYTES} bytes")
        if not self.jobs.fits_group(spec, client.user):
            return m.Declined(spec.id, "it does not match the other ranks of its group")
        missing = [
            digest for digest in spec.blobs if digest not in self.jobs.blobs_in_use and digest not in self._blobs
        ]
        return m.NeedBlobs(spec.id, missing) if missing else None

    def _follow(self, client: Client, caller: Caller, message: m.Follow) -> m.Message | None:
        job = self.jobs.get(message.job)
        if job is None:
            return m.JobUpdate(message.job, "failed", ending=Ending("lost", "is not known to this cluster"))
        if not caller.may_touch(job.user):
            return m.Declined(message.job, f"it belongs to {job.user}")
        self.jobs.follow(job, client)
        return None

    # Anyone with a token

    def _hello(self, peer: Peer, caller: Caller, message: m.Hello) -> m.Message:
        return m.Welcome(caller.user, caller.role, self.settings, self.identity.machine, VERSION, self.journal.wall)

    def _cancel(self, peer: Peer, caller: Caller, message: m.Cancel) -> None:
        job = self.jobs.find(message.job, caller)
        if not caller.may_touch(job.user):
            raise Refusal(f"job {job.spec.id} belongs to {job.user}")
        self.jobs.cancel(job, message.why or f"was cancelled by {caller.user}")

    def _find_actor(self, peer: Peer, caller: Caller, message: m.FindActor) -> m.Message | None:
        job = self.jobs.named(caller.user, message.name)
        return m.Actor(job.spec.id, job.spec.label, job.spec.interface, self.jobs.route(job)) if job else None

    def _explain(self, peer: Peer, caller: Caller, message: m.Explain) -> m.Message:
        self.jobs.schedule()
        return views.explanation(self.jobs.find(message.job, caller), self.jobs, self.workers, caller)

    def _status(self, peer: Peer, caller: Caller, message: m.GetStatus) -> m.Message:
        self.jobs.schedule()
        return m.Status(views.cluster_view(self, message))

    def _get_workers(self, peer: Peer, caller: Caller, message: m.GetWorkers) -> m.Message:
        return m.Workers([worker.spec for worker in self.workers.values()])

    def _tokens(self, peer: Peer, caller: Caller, message: m.AddToken | m.RevokeToken | m.ListTokens) -> m.Message:
        if caller.role != "owner" or caller.job:
            raise Refusal("only the cluster's owner manages tokens")
        if isinstance(message, m.ListTokens):
            return m.Tokens([Principal(known.user, known.role) for known in self.accounts.principals.values()])
        answer: m.Message = m.Done()
        if isinstance(message, m.RevokeToken):
            self._revoke(message.user)
        elif self.trouble:
            raise Refusal(self.trouble)
        else:
            answer = m.NewToken(credentials.new_secret())
            self.accounts.add(message.user, message.role, answer.secret)
        principals = m.Principals(list(self.accounts.principals.values()))
        for worker_peer in self._worker_at:
            self.journal.send(worker_peer, principals)
        return answer

    def _revoke(self, user: str) -> None:
        self.accounts.revoke(user)
        why = f"was ended because the token of {user} was revoked"
        for job in self.jobs.live():
            if job.user == user:
                self.jobs.cancel(job, why)
        for peer in [*self._worker_at, *self._client_at]:
            if self.accounts.identify(peer.key) is None and (
                peer in self._worker_at or self._client_at[peer].user == user
            ):
                self.journal.send(peer, m.Refused("wrong token: it has been revoked", fatal=True))
                if peer in self._worker_at:
                    self._lose_worker(self._worker_at[peer], "had its token revoked")
        for client in [client for client in self.clients.values() if client.user == user]:
            self._drop_client(client, why)


_Handlers = dict[type[m.Message], Callable[..., m.Message | None]]
_FROM_WORKERS: _Handlers = {m.Heartbeat: Cluster._heartbeat, m.Reported: Cluster._reported, m.Leave: Cluster._leave}
_FROM_CLIENTS: _Handlers = {m.Submit: Cluster._submit, m.Follow: Cluster._follow, m.Detach: Cluster._detach}
_FROM_ANYONE: _Handlers = {
    m.Hello: Cluster._hello,
    m.Register: Cluster._register,
    m.Attach: Cluster._attach,
    m.Cancel: Cluster._cancel,
    m.FindActor: Cluster._find_actor,
    m.Explain: Cluster._explain,
    m.GetStatus: Cluster._status,
    m.GetWorkers: Cluster._get_workers,
    m.AddToken: Cluster._tokens,
    m.RevokeToken: Cluster._tokens,
    m.ListTokens: Cluster._tokens,
}
