"""The master's decisions. A message or the passing of time goes in; records and messages come out of `settle`.

Connections deliver in order or break. After a break the peer says everything anew, so nothing here is ever resent on
a timer, and every handler tolerates hearing the same thing twice.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from operator import attrgetter
from typing import NamedTuple

from remote._version import VERSION
from remote.credentials import tokens
from remote.exceptions import ClusterError
from remote.master.scheduling.fair_share import FairShare, UserUsage
from remote.master.services.batch_service import BatchService
from remote.master.services.client_service import ClientService
from remote.master.services.worker_service import WorkerService
from remote.master.state import lookup, monitor_keys, views
from remote.master.state.accounts import Accounts, Requester
from remote.master.state.job import Job
from remote.master.state.job_lifecycle import JobLifecycle
from remote.master.state.journal import Journal, Sends, Writes
from remote.master.state.members import ClientEntry, WorkerEntry
from remote.master.worker_manager import WorkerManager
from remote.protocol import messages as m
from remote.protocol.error_codes import Refusal
from remote.protocol.records import Principal, Settings, WorkerSpec, printable
from remote.transport.listener import Peer

_TOKEN_CHANGES = m.AddToken, m.RevokeToken, m.RevokeMonitorKey
RECONNECT_GRACE_S = 0.5
"""A peer whose connection closed has this long to make a new one."""
LONGEST_STEP_S = 0.2
"""Time in which the master did not run is not held against its peers."""
_LONG_STALL_S = 2.0
"""After this long a pause, peers may have given up their connections, and need time to make new ones."""


class Identity(NamedTuple):
    secret: bytes
    owner: str
    address: str = ""
    machine: str = ""


class StoredState(NamedTuple):
    principals: list[Principal]
    workers: list[WorkerSpec]
    jobs: list[Job]
    usage: Sequence[UserUsage] = ()


class Cluster:
    def __init__(
        self, identity: Identity, settings: Settings, stored: StoredState, blobs: Container[str], wall: float
    ) -> None:
        self.identity, self.settings = identity, settings
        self.journal = journal = Journal(wall)
        self.manager = WorkerManager()
        self.accounts = Accounts(identity.secret, identity.owner, stored.principals, journal)
        self.workers: dict[str, WorkerEntry] = {}
        self.jobs = JobLifecycle(journal, self.manager, self.accounts, self.workers, FairShare(journal, stored.usage))
        self._batch_service = BatchService(journal, self.manager, self.jobs, blobs)
        self._worker_service = WorkerService(journal, settings, self.manager, self.accounts, self.jobs, self.workers)
        self._client_service = ClientService(journal, settings, self.accounts, self.jobs, blobs)
        self.clients = self._client_service.clients
        self._ticked_at = wall
        self._lenient_until = 0.0
        self._unstored: Writes = {}
        self._withheld: Sends = []
        self._token_changes: dict[tuple[Peer, int], m.Message] = {}
        self._worker_service.recover(stored.workers)
        self.jobs.recover(stored.jobs)
        self._batch_service.reruns.add(stored.jobs)
        self._client_service.recover()

    # Entry points

    def handle(self, peer: Peer, ref: int, message: m.Message, wall: float) -> None:
        self.journal.wall = wall
        answer: m.Message | None
        if (caller := self.accounts.identify(peer.key)) is None:
            answer = m.REVOKED
        else:
            try:
                answer = self._dispatch(peer, caller, message)
                if isinstance(message, _TOKEN_CHANGES):
                    self._token_changes[peer, ref] = message
            except Refusal as refusal:
                answer = m.Refused(refusal.code, refusal.text)
        if answer or ref:
            self.journal.send(peer, answer or m.Done(), ref)

    def disconnect(self, peer: Peer) -> None:
        deadline = max(self.journal.now + RECONNECT_GRACE_S, self._lenient_until)
        self._worker_service.disconnect(peer, deadline)
        self._client_service.disconnect(peer, deadline)

    def tick(self, elapsed_s: float, wall: float) -> None:
        self.journal.now += min(elapsed_s, LONGEST_STEP_S)
        away_s = max(elapsed_s, wall - self._ticked_at)  # only the wall clock runs while a machine is suspended
        self.journal.wall = self._ticked_at = wall
        if away_s > _LONG_STALL_S:
            self._give_time(min(away_s, self.settings.worker_timeout_s))
        self._worker_service.expire()
        self._client_service.expire()
        self.jobs.expire()
        self.jobs.shares.forget_idle_users()

    def close(self) -> None:
        self.jobs.end_all("was ended because the cluster was stopped")
        for peer in [*self._worker_service.at, *self._client_service.at]:
            self.journal.send(peer, m.Closing())
        for worker in list(self.workers.values()):
            self._worker_service.lose(worker, "was stopped", planned=True)
        for principal in [principal for principal in self.accounts.principals.values() if principal.until_stop]:
            self.accounts.revoke(principal.user)

    def settle(self, commit: Callable[[Writes], object]) -> Sends:
        """Grant what can be granted, have `commit` store the records, and give the messages that may then be sent.

        While `commit` raises `ClusterError`, running jobs are served and no other starts.
        """
        self.jobs.schedule()
        writes, sends = self.journal.take()
        self._unstored.update(writes)
        try:
            if self._unstored:
                commit(self._unstored)
        except ClusterError as error:
            sends = self._take_back(sends, printable(str(error)))
        else:
            sends, self._withheld, self._unstored, self.journal.trouble = self._withheld + sends, [], {}, ""
        self.jobs.just_started.clear()
        self._batch_service.unstored.clear()
        self._token_changes.clear()
        return sends

    @property
    def must_sync(self) -> bool:
        """The coming commit has new commands, whose ids will be printed, and must then outlast a power cut."""
        return bool(self._batch_service.unstored)

    def validate(self) -> None:
        self.manager.validate()
        held = {
            job: holding.grant
            for worker in self.workers
            for job, holding in self.manager.capacity(worker).holdings.items()
        }
        assert held == {job.spec.id: job.grant for job in self.jobs.running.values()}
        assert self.manager.worker_num == len(self.workers)
        assert all(job.spec.detached or job.cancelled or job.client in self.clients for job in self.jobs.live())
        assert self._worker_service.at == {worker.peer: worker for worker in self.workers.values() if worker.peer}
        assert self._client_service.at == {client.peer: client for client in self.clients.values() if client.peer}
        self.jobs.validate()

    def _give_time(self, allowance_s: float) -> None:
        self._lenient_until = max(self._lenient_until, self.journal.now + allowance_s)
        members: list[WorkerEntry | ClientEntry] = [*self.workers.values(), *self.clients.values()]
        for member in members:
            member.deadline = max(member.deadline, self._lenient_until)

    def _take_back(self, sends: Sends, trouble: str) -> Sends:
        """Let nothing out that a master restarted without the unstored records would contradict."""
        if not self.journal.trouble:
            self.journal.note("trouble", "", trouble)
        self.journal.trouble = trouble
        unstarted = self.jobs.fail_just_started(f"could not be started: {trouble}")
        self._batch_service.withdraw_unstored(f"was not accepted: {trouble}")
        for change in self._token_changes.values():
            if isinstance(change, m.AddToken) and change.user in self.accounts.principals:
                self._revoke(change.user)
        writes, later = self.journal.take()
        self._unstored.update(writes)
        allowed: Sends = []
        for peer, message, ref in sends + later:
            if isinstance(message, m.Forget):  # the worker must keep the end, or the attempt could run again
                self._withheld.append((peer, message, ref))
            elif isinstance(message, m.NewToken | m.Queued):
                allowed.append((peer, m.Refused("unavailable", trouble), ref))
            elif isinstance(message, m.Done) and (peer, ref) in self._token_changes:
                what = "key" if isinstance(self._token_changes[peer, ref], m.RevokeMonitorKey) else "token"
                text = f"the {what} is revoked, but a restart may undo that: {trouble}"
                allowed.append((peer, m.Refused("unavailable", text), ref))
            elif not (isinstance(message, m.Launch) and (message.spec.id, message.attempt) in unstarted):
                allowed.append((peer, message, ref))
        return allowed

    # Messages

    def _dispatch(self, peer: Peer, caller: Requester, message: m.Message) -> m.Message | None:
        match message:
            case m.Heartbeat() if message.backup_for:
                self._worker_service.hear_backup_heartbeat(caller, message)
                self._client_service.vouch_for(message.clients)
                return None
            case m.Heartbeat() | m.Reported() | m.Leave():
                return self._from_worker(peer, message)
            case m.Register():
                return self._worker_service.register(peer, caller, message)
            case m.Hello():
                return self._welcome(caller)
            case m.RevokeToken() if caller.role == "worker" and message.user == caller.user:
                self._revoke(caller.user)  # an invited machine hands its token back when it leaves
                return m.Done()
            case _ if caller.role == "worker":
                raise Refusal("forbidden", "a worker's token can only be used to join as a worker")
            case m.Submit() | m.Follow() | m.Detach():
                return self._from_client(peer, caller, message)
            case m.Attach():
                self._client_service.attach(peer, caller, message)
                return self._welcome(caller)
            case m.FollowJobs():
                self._client_service.follow_states(peer, message.ids)
                return None
            case m.Cancel():
                self._cancel(caller, [lookup.find_one(self.jobs, message.job, caller)], message.why)
                return None
            case m.CancelJobs():
                self._cancel(caller, list(filter(None, map(self.jobs.get, message.ids))))
                return None
            case m.SubmitCommands():
                return self._batch_service.submit(caller, message)
            case m.Drain():
                return self._worker_service.drain(caller, message)
            case m.Launchable():
                return self._worker_service.offer(message)
            case m.Rerun():
                return self._batch_service.rerun(caller, message)
            case m.ListReruns():
                return self._batch_service.reruns.since(caller, message.after)
            case m.GetSecretNames():
                return self._batch_service.secret_names(caller, message)
            case m.NoteReported():
                self._batch_service.note_reported(caller, message)
                return None
            case m.RevokeMonitorKey():
                return monitor_keys.revoke_key(self.accounts, caller, message)
            case m.AddToken() | m.RevokeToken() | m.ListTokens():
                return self._manage_tokens(caller, message)
        return self._answer_query(peer, caller, message)

    def _from_worker(self, peer: Peer, message: m.Heartbeat | m.Reported | m.Leave) -> m.Message | None:
        worker = self._worker_service.at.get(peer)
        if worker is None:
            return m.Rejoin()
        match message:
            case m.Heartbeat():
                self._worker_service.heard(worker, message.load)
                self._client_service.vouch_for(message.clients)
            case m.Reported():
                self._worker_service.heard(worker)
                worker.used_at = self.journal.now
                self.jobs.apply(worker, message.report)
            case m.Leave():
                self._worker_service.lose(worker, message.why, planned=not message.failed)
        return None

    def _from_client(self, peer: Peer, caller: Requester, message: m.Submit | m.Follow | m.Detach) -> m.Message | None:
        client = self._client_service.at.get(peer)
        if client is None:
            raise Refusal("conflict", "this connection is not attached as a client")
        match message:
            case m.Submit():
                return self._client_service.submit(peer, client, message.spec)
            case m.Follow():
                return self._client_service.follow(peer, caller, message.job)
        self._client_service.drop(client, "was ended because its client disconnected")
        return None

    def _answer_query(self, peer: Peer, caller: Requester, message: m.Message) -> m.Message | None:
        match message:
            case m.FindActor():
                job = self.jobs.named(caller.user, message.name)
                return (
                    m.Actor(job.spec.id, job.spec.label, job.spec.interface, self.jobs.followers.route(job))
                    if job
                    else None
                )
            case m.Explain():
                self.jobs.schedule()
                return views.explanation(lookup.find_one(self.jobs, message.job, caller), self, caller)
            case m.GetStatus():
                self.jobs.schedule()
                return m.Status(views.cluster_view(self, message, caller))
            case m.FindJobs():
                found = (
                    job for text in message.texts for job in lookup.find_all(self.jobs, text, caller, message.classes)
                )
                return m.JobIds(list(dict.fromkeys(job.spec.id for job in found)))
            case m.ListJobs():
                listed = [*(self.jobs.ended.values() if message.ended else ()), *self.jobs.live()]
                return m.JobIds([job.spec.id for job in sorted(listed, key=attrgetter("order"))])
            case m.GetJobs():
                self.jobs.schedule()
                return m.JobViews(views.job_views(filter(None, map(self.jobs.get, message.ids)), self.jobs, caller))
            case m.GetWorkers():
                return m.Workers([worker.spec for worker in self.workers.values()])
            case m.GetMonitorKey():
                return monitor_keys.give_key(self, peer, caller, message)
            case m.GetViewers():
                return monitor_keys.list_viewers(self, peer, caller, message)
        raise Refusal("invalid", f"the master takes no {type(message).__name__} message")

    def _welcome(self, caller: Requester) -> m.Welcome:
        return m.Welcome(caller.user, caller.role, self.settings, self.identity.machine, VERSION, self.journal.wall)

    def _cancel(self, caller: Requester, jobs: list[Job], why: str = "") -> None:
        if foreign := next((job for job in jobs if not caller.may_touch(job.user)), None):
            raise Refusal("forbidden", f"job {foreign.spec.id} belongs to {foreign.user}")
        for job in jobs:
            self.jobs.cancel(job, why or f"was cancelled by {caller.user}")

    def _manage_tokens(self, caller: Requester, message: m.AddToken | m.RevokeToken | m.ListTokens) -> m.Message:
        if caller.role != "owner" or caller.job:
            raise Refusal("forbidden", "only the cluster's owner manages tokens")
        if isinstance(message, m.ListTokens):
            return m.Tokens([Principal(known.user, known.role) for known in self.accounts.principals.values()])
        if isinstance(message, m.RevokeToken):
            self._revoke(message.user)
            return m.Done()
        if self.journal.trouble:
            raise Refusal("unavailable", self.journal.trouble)
        secret = tokens.new_secret()
        self.accounts.add(message.user, message.role, secret, message.until_stop)
        self._worker_service.tell_principals()
        return m.NewToken(secret)

    def _revoke(self, user: str) -> None:
        self.accounts.revoke(user)
        self._client_service.revoke(user)
        self._worker_service.tell_principals()
