"""The jobs that the master knows, live and ended, and how to find them by id, name or client."""

from collections import Counter, OrderedDict, deque

from remote.master.state.failed_commands import FailedCommands
from remote.master.state.job import Job
from remote.master.state.journal import Journal
from remote.protocol import limits
from remote.protocol.error_codes import Refusal


class JobTable:
    """The indexes of jobs. The subclass `JobLifecycle` moves jobs from one state to the next."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self.queued: OrderedDict[str, Job] = OrderedDict()
        self.running: dict[str, Job] = {}
        self.ended: OrderedDict[str, Job] = OrderedDict()
        self.queued_by_user: Counter[str] = Counter()
        self.ended_by_state: Counter[str] = Counter()
        self.by_client: dict[str, dict[str, Job]] = {}
        self.blobs_in_use: Counter[str] = Counter()
        self.originals: dict[str, str] = {}
        """For each rerun, the job that it is a copy of. The newest rerun is last."""
        self._ended_actors: deque[str] = deque()
        self._ended_commands: deque[str] = deque()
        """Each kind has its own limit, because actors come and go fast and would crowd out commands."""
        self._named: dict[tuple[str, str], list[Job]] = {}
        """A user's live actors of one name, oldest first. The name means the last, and only the first may run."""
        self._failed_commands = FailedCommands()
        self._submitted = 0

    def get(self, job: str) -> Job | None:
        return self.running.get(job) or self.queued.get(job) or self.ended.get(job)

    def live(self) -> list[Job]:
        return [*self.running.values(), *self.queued.values()]

    def named(self, user: str, name: str) -> Job | None:
        actors = self._named.get((user, name))
        return actors[-1] if actors else None

    def namesakes(self, job: Job) -> list[Job]:
        """Return the live actors that have the job's name, oldest first. There are several during a replacement."""
        return [] if job.spec.name is None else self._named.get((job.user, job.spec.name), [])

    def predecessor(self, job: Job) -> Job | None:
        """Return the replaced actor that must be gone before this live job may start."""
        actors = self.namesakes(job)
        return actors[0] if actors and actors[0] is not job else None

    def find_all(self, text: str, user: str, classes: bool = False) -> list[Job]:
        """Return the jobs that a user means by an id, a name, the start of an id or, with `classes`, a class's name."""
        if job := self.get(text) or self.named(user, text):
            return [job]
        known = [*self.ended.values(), *self.live()]
        own = [job for job in known if job.user == user]
        commands = [job for job in own if job.spec.command and job.spec.label == text and job.bears_its_name]
        if commands:
            return sorted(commands, key=lambda job: job.order)
        actors = [job for job in own if job.spec.name == text][-1:]  # Only the latest actor of that name counts.
        if classes and not actors:
            actors = [job for job in own if not job.spec.command and job.spec.label == text]
        if actors:
            return actors
        matches = [job for job in known if len(text) >= 3 and job.spec.id.startswith(text)]
        if len(matches) > 1:
            raise Refusal("invalid", f"{len(matches)} job ids start with {text!r}")
        if not matches:
            raise Refusal("not_found", f"there is no job {text!r}")
        return matches

    def find_one(self, text: str, user: str) -> Job:
        found = self.find_all(text, user)
        if len(found) > 1:
            advice = "give one's id, as `xparl queue --all` lists them"
            raise Refusal("invalid", f"{len(found)} jobs are named {text!r}; {advice}")
        return found[0]

    def replace_failed(self, new: Job) -> None:
        for old in self._failed_commands.replaced_by(new):
            old.replaced = True
            self._save(old)

    def note_reported(self, job: Job) -> None:
        if job.spec.command and job.state in ("failed", "cancelled") and not job.reported:
            job.reported = True
            self._failed_commands.add(job)
            self._save(job)

    def note_rerun(self, job: Job, copy: str) -> None:
        job.rerun_as = copy
        self.originals[copy] = job.spec.id
        self._save(job)

    def validate(self) -> None:
        live = self.live()
        assert all(job.state == "queued" for job in self.queued.values())
        assert all(job.state == "running" for job in self.running.values())
        assert not any(job.is_live for job in self.ended.values())
        assert +self.queued_by_user == Counter(job.user for job in self.queued.values())
        assert sum(map(len, self.by_client.values())) == len(live)
        pinned = [job.spec.blobs for job in live] + [_kept_blobs(job) for job in self.ended.values()]
        assert self.blobs_in_use == Counter(digest for digests in pinned for digest in digests)
        named = [job for job in live if job.spec.name is not None]
        assert sum(map(len, self._named.values())) == len(named)
        assert all(job in self.namesakes(job) for job in named)
        for *replaced, newest in self._named.values():
            assert not replaced or (len(replaced) == 1 and replaced[0].cancelled and newest.state == "queued")

    def _is_live(self, job: str) -> bool:
        return job in self.queued or job in self.running

    def _admit(self, job: Job) -> None:
        job.order = self._submitted = self._submitted + 1
        self._index_live(job)

    def _index_live(self, job: Job) -> None:
        self.by_client.setdefault(job.client, {})[job.spec.id] = job
        self.blobs_in_use.update(job.spec.blobs)
        if job.spec.name is not None:
            self._named.setdefault((job.user, job.spec.name), []).append(job)

    def _unindex_live(self, job: Job) -> None:
        del self.by_client[job.client][job.spec.id]
        if not self.by_client[job.client]:
            del self.by_client[job.client]
        self._unpin(job.spec.blobs)
        if job.spec.name is not None:
            self.namesakes(job).remove(job)
            if not self.namesakes(job):
                del self._named[job.user, job.spec.name]

    def _remember_ended(self, job: Job) -> None:
        self.ended[job.spec.id] = job
        self.ended_by_state[job.state] += 1
        self.blobs_in_use.update(_kept_blobs(job))
        self._failed_commands.add(job)
        if job.rerun_as:
            self.originals[job.rerun_as] = job.spec.id
        ids = self._ended_commands if job.spec.command else self._ended_actors
        ids.append(job.spec.id)
        if len(ids) > (limits.ENDED_COMMANDS if job.spec.command else limits.ENDED_JOBS):
            self._forget_ended(self.ended.pop(ids.popleft()))

    def _forget_ended(self, job: Job) -> None:
        self.ended_by_state[job.state] -= 1
        self._unpin(_kept_blobs(job))
        self._failed_commands.remove(job)
        self.originals.pop(job.spec.id, None)
        self.originals.pop(job.rerun_as, None)
        self._journal.save("jobs", job.spec.id, None)

    def _unpin(self, digests: list[str]) -> None:
        for digest in digests:
            self.blobs_in_use[digest] -= 1
            if not self.blobs_in_use[digest]:
                del self.blobs_in_use[digest]

    def _save(self, job: Job) -> None:
        self._journal.save("jobs", job.spec.id, job)


def _kept_blobs(job: Job) -> list[str]:
    """An ended command keeps its environment, for a rerun. Its files, which may be large, stay only in the cache."""
    return [job.spec.command.environment] if job.spec.command and job.spec.command.environment else []
