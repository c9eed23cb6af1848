"""The master's decisions. A message or the passing of time goes in; records and messages come out of `settle`.

Connections deliver in order or break. After a break the peer says everything anew, so nothing here is ever resent on
a timer, and every handler tolerates hearing the same thing twice.
"""

from collections.abc import Callable, Container

from remote._version import VERSION
from remote.credentials import tokens
from remote.exceptions import ClusterError
from remote.master.lending.lending_service import LendingService
from remote.master.services import cluster_status, monitor_keys, queries
from remote.master.services.batch_service import BatchService
from remote.master.services.client_service import ClientService
from remote.master.services.worker_service import WorkerService
from remote.master.state.accounts import Requester
from remote.master.state.cluster_state import ClusterState, Identity, StoredState
from remote.master.state.job import Job
from remote.master.state.journal import Sends, Writes
from remote.master.state.members import ClientEntry, WorkerEntry
from remote.protocol import messages as m
from remote.protocol.error_codes import Refusal
from remote.protocol.records import Principal, Settings, printable
from remote.transport.listener import Peer

_TOKEN_CHANGES = m.AddToken, m.RevokeToken, m.RevokeMonitorKey
RECONNECT_GRACE_S = 0.5
"""A peer whose connection closed has this long to make a new one."""
LONGEST_STEP_S = 0.2
"""One tick advances the clock by at most this, so that a stall of the master does not time out its peers."""
_LONG_STALL_S = 2.0
"""After this long a pause, peers may have given up their connections, and need time to make new ones."""


class Cluster(ClusterState):
    def __init__(
        self, identity: Identity, settings: Settings, stored: StoredState, blobs: Container[str], wall: float
    ) -> None:
        super().__init__(identity, settings, stored, blobs, wall)
        self._batch_service = BatchService(self)
        self._worker_service = WorkerService(self)
        self._client_service = ClientService(self)
        self._lending = LendingService(self)
        self._ticked_at = wall
        self._lenient_until = 0.0
        self._unstored: Writes = {}
        self._withheld: Sends = []
        """Messages that must wait until the unstored records are stored."""
        self._token_changes: dict[tuple[Peer, int], m.Message] = {}
        self._worker_service.recover(stored.workers)
        self.jobs.recover(stored.jobs)
        self._batch_service.note_reruns(stored.jobs)
        self._client_service.recover(was_running=bool(stored.workers))

    # Entry points

    def handle(self, peer: Peer, ref: int, message: m.Message, wall: float) -> None:
        self.journal.wall = wall
        answer: m.Message | None
        caller = self.accounts.identify(peer.key)
        if caller is None:
            answer = m.REVOKED
        elif isinstance(message, m.GetStatus) and caller.role != "worker":
            self.long_tasks.start(cluster_status.send(self, caller, message, peer, ref), peer)
            return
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
        self.long_tasks.abandon(peer)
        self._worker_service.disconnect(peer, deadline)
        self._client_service.disconnect(peer, deadline)

    def greeting_of(self, peer: Peer) -> m.Attach | None:
        client = self._client_service.by_peer.get(peer)
        return client.greeting if client else None

    def note_client_exit(self, greeting: m.Attach) -> None:
        self._client_service.note_exit(greeting)

    def tick(self, elapsed_s: float, wall: float) -> None:
        self.journal.now += min(elapsed_s, LONGEST_STEP_S)
        away_s = max(elapsed_s, wall - self._ticked_at)  # Only the wall clock runs while a machine is suspended.
        self.journal.wall = self._ticked_at = wall
        if away_s > _LONG_STALL_S:
            self._give_time(min(away_s, self.settings.worker_timeout_s))
        self._worker_service.expire()
        self._client_service.expire()
        self._lending.tick()
        self.jobs.expire()
        self.jobs.shares.forget_idle_users()
        self.accounts.compute_some_keys()

    def close(self) -> None:
        self.jobs.end_all("was ended because the cluster was stopped")
        for peer in [*self._worker_service.by_peer, *self._client_service.by_peer]:
            self.journal.send(peer, m.Closing())
        for worker in list(self.workers.values()):
            self._worker_service.lose(worker, "was stopped", planned=True)
        for principal in [principal for principal in self.accounts.principals.values() if principal.until_stop]:
            self.accounts.revoke(principal.user)

    def settle(self, commit: Callable[[Writes], object]) -> Sends:
        """Grant what can be granted, have `commit` store the records, and return the messages that may then be sent.

        While `commit` raises `ClusterError`, running jobs are served and no other starts.
        """
        self._lending.schedule()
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
        """Whether the coming commit must outlast a power cut, because it has new commands whose ids will be printed."""
        return bool(self._batch_service.unstored)

    def validate(self) -> None:
        self.manager.validate()
        capacities = map(self.manager.capacity, self.workers)
        held = {job: holding.grant for capacity in capacities for job, holding in capacity.holdings.items()}
        assert held == {job.spec.id: job.grant for job in self.jobs.running.values()}
        assert self.manager.worker_num == len(self.workers)
        assert all(job.spec.detached or job.cancelled or job.client in self.clients for job in self.jobs.live())
        assert self._worker_service.by_peer == {worker.peer: worker for worker in self.workers.values() if worker.peer}
        assert self._client_service.by_peer == {client.peer: client for client in self.clients.values() if client.peer}
        self.jobs.validate()

    def _give_time(self, allowance_s: float) -> None:
        self._lenient_until = max(self._lenient_until, self.journal.now + allowance_s)
        members: list[WorkerEntry | ClientEntry] = [*self.workers.values(), *self.clients.values()]
        for member in members:
            member.deadline = max(member.deadline, self._lenient_until)

    def _take_back(self, sends: Sends, trouble: str) -> Sends:
        """After a failed commit, undo or withhold all that a master restarted from the store would contradict."""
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
            if isinstance(message, m.Forget):  # The worker must keep the end, or the attempt could run again.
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
            case m.Heartbeat() | m.Reported() | m.Leave():
                return self._from_worker(peer, message)
            case m.Register():
                return self._worker_service.register(peer, caller, message)
            case m.Hello():
                return self._welcome(caller)
            case m.RevokeToken() if caller.role == "worker" and message.user == caller.user:
                self._revoke(caller.user)  # An invited machine hands its token back when it leaves.
            case _ if caller.role == "worker":
                raise Refusal("forbidden", "a worker's token can only be used to join as a worker")
            case m.Submit() | m.Follow() | m.ReportFunctions() | m.Detach():
                return self._from_client(peer, caller, message)
            case m.Attach():
                self._client_service.attach(peer, caller, message)
                return self._welcome(caller)
            case m.ProcessActivity():
                self.jobs.sharing.activities.note(peer, message)
            case m.FollowJobs():
                self._client_service.follow_states(peer, message.ids)
                return None
            case m.Cancel():
                self._cancel(caller, [self.jobs.find_one(message.job, caller.user)], message.why)
            case m.CancelJobs():
                self._cancel(caller, list(filter(None, map(self.jobs.get, message.ids))))
            case m.SubmitCommands():
                return self._batch_service.submit(caller, message)
            case m.Drain():
                return self._worker_service.drain(caller, message)
            case m.Launchable():
                return self._worker_service.offer(message)
            case m.Rerun():
                return self._batch_service.rerun(caller, message)
            case m.ListReruns():
                return self._batch_service.list_reruns(caller, message.after)
            case m.GetSecretNames():
                return self._batch_service.secret_names(caller, message)
            case m.NoteReported():
                self._batch_service.note_reported(caller, message)
            case m.RevokeMonitorKey():
                return monitor_keys.revoke_key(self.accounts, caller, message.user or caller.user)
            case m.AddToken() | m.RevokeToken() | m.ListTokens():
                return self._manage_tokens(caller, message)
            case _:
                return queries.answer(self, caller, message)
        return None

    def _from_worker(self, peer: Peer, message: m.Heartbeat | m.Reported | m.Leave) -> m.Message | None:
        worker = self._worker_service.by_peer.get(peer)
        if worker is None:
            return m.Rejoin()
        match message:
            case m.Heartbeat():
                self._worker_service.hear_heartbeat(worker, message)
                self._client_service.vouch_for(message.clients)
                return self._client_service.unknown_owners(worker.load.values)
            case m.Reported():
                self._worker_service.heard(worker)
                worker.used_at = self.journal.now
                self.jobs.apply(worker, message.report)
                self._lending.note_listening(message.report.job)
            case m.Leave():
                self._worker_service.lose(worker, message.why, planned=not message.failed)
        return None

    def _from_client(self, peer: Peer, caller: Requester, message: m.Message) -> m.Message | None:
        client = self._client_service.by_peer.get(peer)
        if client is None:
            raise Refusal("conflict", "this connection is not attached as a client")
        match message:
            case m.Submit():
                return self._client_service.submit(peer, client, self.jobs.as_child_of(caller.job or "", message.spec))
            case m.Follow():
                return self._client_service.follow(peer, caller, message.job)
            case m.ReportFunctions():
                client.functions = message.functions
                return None
        self._client_service.drop(client, "was ended because its client disconnected")
        return None

    def _welcome(self, caller: Requester) -> m.Welcome:
        return m.Welcome(caller.user, caller.role, self.settings, self.identity.machine, VERSION, self.journal.wall)

    def _cancel(self, caller: Requester, jobs: list[Job], why: str = "") -> None:
        for job in jobs:
            if not caller.may_touch(job.user):
                raise Refusal("forbidden", f"job {job.spec.id} belongs to {job.user}")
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
