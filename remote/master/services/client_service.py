"""Clients, as the master sees them: they attach, ask for actors, and leave, which ends their actors."""

import msgspec

from remote.master.state.accounts import Requester
from remote.master.state.cluster_state import ClusterState
from remote.master.state.members import ClientEntry
from remote.protocol import limits
from remote.protocol import messages as m
from remote.protocol.error_codes import Refusal
from remote.protocol.records import Ending, HeldValues, Interface, JobSpec
from remote.transport.listener import Peer

_CLIENT_DIED = "was ended because its client died"


class ClientService:
    def __init__(self, state: ClusterState) -> None:
        self._state, self._journal, self._settings = state, state.journal, state.settings
        self._accounts, self._jobs, self.clients = state.accounts, state.jobs, state.clients
        self.by_peer: dict[Peer, ClientEntry] = {}
        self._all_known_at = 0.0
        """By this time, every client of the master before this one has attached again or is dead."""

    def recover(self, was_running: bool) -> None:
        """Expect back the clients on which live jobs depend."""
        self._all_known_at = self._settings.client_timeout_s if was_running else 0.0
        for job in self._jobs.live():
            if not (job.spec.detached or job.cancelled or job.client in self.clients):
                client = ClientEntry(m.Attach(job.client, 0), job.user, job.program, job.submitted_at, recovered=True)
                client.deadline = self._settings.client_timeout_s
                self.clients[job.client] = client

    def attach(self, peer: Peer, caller: Requester, message: m.Attach) -> None:
        client = self.clients.get(message.client)
        if self.by_peer.get(peer, client) is not client:
            raise Refusal("conflict", "this connection is already attached as another client")
        if client is None:
            parent = self._jobs.get(caller.job) if caller.job else None
            program = (parent.program or parent.spec.id) if parent else message.client
            self.clients[message.client] = client = ClientEntry(message, caller.user, program, self._journal.wall)
        elif client.user != caller.user or message.epoch < client.greeting.epoch:
            raise Refusal("conflict", "that client is attached on another connection")
        if client.peer:
            self._forget(client.peer)
        client.greeting, client.peer, client.recovered = message, peer, False
        self.by_peer[peer] = client
        self._jobs.sharing.activities.add(peer, client, caller.job or "")

    def vouch_for(self, clients: list[str]) -> None:
        """Keep clients that are too busy to attach to a restarted master, since a worker has seen them alive."""
        for client in map(self.clients.get, clients):
            if client and client.recovered:
                client.deadline = self._journal.now + self._settings.client_timeout_s

    def unknown_owners(self, values: tuple[HeldValues, ...]) -> m.UnknownClients | None:
        """Tell a worker whose values it may free."""
        unknown = [held.client for held in values if held.client not in self.clients]
        return m.UnknownClients(unknown) if unknown and self._journal.now >= self._all_known_at else None

    def disconnect(self, peer: Peer, deadline: float) -> None:
        if client := self._forget(peer):
            client.peer, client.deadline = None, deadline

    def note_exit(self, greeting: m.Attach) -> None:
        """Stop waiting for a disconnected client whose process has exited."""
        client = self.clients.get(greeting.client)
        if client and client.greeting is greeting and not client.peer:
            self.drop(client, _CLIENT_DIED)

    def _forget(self, peer: Peer) -> ClientEntry | None:
        self._jobs.followers.forget_peer(peer)
        self._jobs.sharing.activities.forget(peer)
        return self.by_peer.pop(peer, None)

    def expire(self) -> None:
        """A client inside a job ends with that job's credential, even if a frozen machine keeps its connection open."""
        for client in list(self.clients.values()):
            is_alive = self._accounts.identify(client.peer.key) if client.peer else client.deadline > self._journal.now
            if not is_alive:
                self.drop(client, _CLIENT_DIED)

    def revoke(self, user: str) -> None:
        why = f"was ended because the token of {user} was revoked"
        for job in self._jobs.live():
            if job.user == user:
                self._jobs.cancel(job, why)
        for client in [client for client in self.clients.values() if client.user == user]:
            self._journal.send(client.peer, m.REVOKED)
            self.drop(client, why)
        for peer in self._jobs.followers.by_peer.keys() - self.by_peer.keys():  # These are commands that wait for jobs.
            if not self._accounts.identify(peer.key):
                self._journal.send(peer, m.REVOKED)
                self._forget(peer)

    def drop(self, client: ClientEntry, why: str) -> None:
        del self.clients[client.greeting.client]
        if client.peer:
            self._forget(client.peer)
        for job in list(self._jobs.by_client.get(client.greeting.client, {}).values()):
            if not job.spec.detached:
                self._jobs.cancel(job, why)

    def submit(self, peer: Peer, client: ClientEntry, spec: JobSpec) -> m.Message | None:
        if known := self._jobs.get(spec.id):
            # Listings show client ids, and that of a departed client is free for anyone to take.
            if (known.client, known.user) != (client.greeting.client, client.user):
                return m.Declined(spec.id, "conflict", "its id is taken")
            self._jobs.followers.follow(known, peer)
            return None
        if objection := self._objection(spec, client):
            return objection
        self._jobs.followers.add(spec.id, peer)
        self._jobs.submit(spec, client)
        return None

    def follow(self, peer: Peer, caller: Requester, job_id: str) -> m.Message | None:
        job = self._jobs.get(job_id)
        if job is None:
            return m.JobUpdate(job_id, "failed", ending=Ending("lost", "is not known to this cluster"))
        if not caller.may_touch(job.user):
            return m.Declined(job_id, "forbidden", f"it belongs to {job.user}")
        self._jobs.followers.follow(job, peer)
        return None

    def follow_states(self, peer: Peer, ids: list[str]) -> None:
        """Serve a command, which does not attach as a client and may wait for any user's jobs."""
        for job_id in ids:
            job = self._jobs.get(job_id)
            if job is None:
                self._journal.send(peer, m.JobUpdate(job_id, "failed"))
            elif job.state == "queued" and not job.attempt:  # A long queue would cost a message for each job.
                self._jobs.followers.add(job_id, peer, state_only=True)
            else:
                self._jobs.followers.follow(job, peer, state_only=True)

    def _objection(self, spec: JobSpec, client: ClientEntry) -> m.Message | None:
        jobs = self._jobs
        if spec.command:
            return m.Declined(spec.id, "invalid", "a command cannot be submitted as an actor")
        if spec.group and spec.if_exists != "error":
            return m.Declined(spec.id, "invalid", "a rank of a group cannot get or replace another actor")
        if other := None if spec.name is None else jobs.named(client.user, spec.name):
            taken = f"the name {spec.name!r} is taken by actor {other.spec.id}"
            if spec.if_exists == "error":
                return m.Declined(spec.id, "name_taken", taken)
            if spec.if_exists == "get" and not other.is_ending:  # A handle of an actor that is ending would be useless.
                if difference := _difference(other.spec.interface, spec.interface):
                    return m.Declined(spec.id, "name_taken", f"{taken}, {difference}")
                return m.Existing(spec.id, jobs.followers.describe_actor(other))
        if why := self._state.why_no_room(1):
            return m.Declined(spec.id, "unavailable", why)
        if len(msgspec.msgpack.encode(spec.env)) + len(spec.cwd) + len(spec.python) > 2 * limits.ENV_BYTES:
            return m.Declined(spec.id, "invalid", f"its environment is over the limit of {limits.ENV_BYTES} bytes")
        if not jobs.fits_group(spec, client.user):
            return m.Declined(spec.id, "invalid", "it does not match the other ranks of its group")
        missing = self._state.missing_blobs(spec)
        return m.NeedBlobs(spec.id, missing) if missing else None


def _difference(found: Interface, wanted: Interface) -> str:
    """Say why a handle of the found actor cannot stand in for the wanted one, or return "" if it can."""
    if wanted.lineage and _in_script(wanted.lineage[0]) not in map(_in_script, found.lineage):
        return f"whose class is {next(iter(found.lineage), 'unknown')} and not {wanted.lineage[0]}"
    if found.wait != wanted.wait:
        return f"which was made with wait={found.wait}, so its methods return {'values' if found.wait else 'futures'}"
    return ""


def _in_script(class_name: str) -> str:
    """A process that `multiprocessing` has spawned knows its script's module by another name."""
    return class_name.replace("__mp_main__.", "__main__.", 1)
