"""A command's questions to the master, which are repeated if the master restarts."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from remote.access import find_master
from remote.access.job_updates import JobUpdates, MasterSilent
from remote.exceptions import ClusterError
from remote.protocol import limits
from remote.protocol import messages as m
from remote.protocol.records import JobState, WorkerSpec
from remote.protocol.status import JobView
from remote.resources import format_duration
from remote.system.host import Address
from remote.transport.backoff import Backoff
from remote.transport.connection import TransportError
from remote.transport.session import M, Session, routing_for

T = TypeVar("T")

_QUIET_ABSENCE_S = 2.0


def in_pieces(items: Sequence[T], size: int = limits.JOBS_PER_MESSAGE) -> Iterator[list[T]]:
    return (list(items[start : start + size]) for start in range(0, len(items), size))


class MasterClient:
    """After a lost connection the question is repeated for up to `timeout_s`, so it must be harmless to ask twice.

    The master must be up at construction. `note` gets the messages for the user. Only one thread may use a client.
    """

    def __init__(self, address: Address, timeout_s: float = 0.0, note: Callable[[str], object] = print) -> None:
        self.access, self.welcome = find_master.sign_in(address)
        self.timeout_s, self.note = timeout_s, note
        self.routing = routing_for(
            address.resolved(), self.access.token, lambda text: self.note(f"Warning: {text}."), self.welcome
        )
        self._session: Session | None = None
        self._updates = JobUpdates(self.access)

    def for_another_thread(self) -> MasterClient:
        """Return a client with connections of its own, which raises at once if the master is away."""
        other = copy.copy(self)
        other.timeout_s, other._session, other._updates = 0.0, None, JobUpdates(self.access)
        return other

    def ask(self, question: m.Message, kind: type[M]) -> M:
        return self._retry(lambda session: session.ask(question, kind))

    def upload(self, digest: str, data: bytes) -> None:
        self._retry(lambda session: session.upload(digest, data))

    def _retry(self, action: Callable[[Session], T], noted: bool = False) -> T:
        began, since, backoff = time.monotonic(), None, Backoff()
        while True:
            try:
                self._session = self._session or Session.with_master(self.access.address, self.access.token)
                return action(self._session)
            except KeyboardInterrupt:  # the interrupt may have come in the middle of a frame
                self.close()
                raise
            except TransportError as error:
                self.close()
                since = since or time.monotonic()
                absent_s = time.monotonic() - since
                if error.kind == "denied" or absent_s >= self.timeout_s:
                    raise
                if time.monotonic() - began > _QUIET_ABSENCE_S and not noted:
                    noted = True
                    self._note_absence()
            time.sleep(backoff.next_delay_s())

    def _note_absence(self) -> None:
        limit = f" up to {format_duration(self.timeout_s)}" if self.timeout_s < float("inf") else ""
        self.note(f"The master at {self.access.address} is away. Waiting{limit} for it to come back.")

    def find(self, texts: Sequence[str], classes: bool = False) -> list[str]:
        """Return the ids that these ids, id prefixes and names stand for. With `classes`, class names count too."""
        found = (job for piece in in_pieces(texts) for job in self.ask(m.FindJobs(piece, classes), m.JobIds).ids)
        return list(dict.fromkeys(found))

    def views(self, ids: Sequence[str]) -> list[JobView]:
        """Return the jobs' views, without those of jobs that the master never knew or has forgotten."""
        return [view for piece in in_pieces(ids) for view in self.ask(m.GetJobs(piece), m.JobViews).jobs]

    def wait_for_changes(self, ids: Iterable[str], timeout_s: float) -> dict[str, JobState]:
        """Follow these jobs too, and return the followed jobs that have changed. It may return early with none."""
        self._updates.follow(ids)
        try:
            return self._updates.wait(timeout_s)
        except TransportError as error:
            is_silent = isinstance(error, MasterSilent) and self.timeout_s > 0
            if is_silent:
                self._note_absence()
            # This waits until the master is back.
            self._retry(lambda session: session.ask(m.Hello(), m.Welcome), noted=is_silent)
            return {}

    def explain(self, job: str) -> m.Explanation:
        return self.ask(m.Explain(job), m.Explanation)

    def check_access(self, job: JobView) -> None:
        if self.welcome.role != "owner" and job.user != self.welcome.user:
            raise ClusterError(f"job {job.id} belongs to {job.user}")

    def worker_session(self, known: m.Explanation) -> Session:
        """Open a session with the worker that has the job's log and files."""
        return self.worker(self.worker_of(known))

    def worker_of(self, known: m.Explanation) -> WorkerSpec:
        job = known.job
        self.check_access(job)
        if not job.attempts:
            raise ClusterError(f"job {job.id} has not started: it {job.reason}")
        if known.holder is None:
            raise ClusterError(f"the log and files of job {job.id} are on {job.hostname}, where no worker runs now")
        return known.holder

    def worker(self, worker: WorkerSpec, timeout_s: float = 20.0) -> Session:
        return Session.with_worker(worker, self.access.address, self.access.call_secret, timeout_s, self.routing)

    def close(self) -> None:
        self._updates.close()
        session, self._session = self._session, None
        if session:
            session.close()

    def __enter__(self) -> MasterClient:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
