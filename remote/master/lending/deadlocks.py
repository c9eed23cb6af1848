"""Find jobs that wait for each other in a circle, and fail the newest request in it.

A party is a job, or a client outside any job. All parties that have said that they are stuck are suspected at first.
Then each is cleared that waits for a party which is not suspected, until only those are left that can never go on.
"""

from collections import deque
from itertools import islice
from typing import NamedTuple

from remote.master.lending.loans import Loans
from remote.master.scheduling.queue import ResourceRequest
from remote.master.state.activities import Reporter
from remote.master.state.cluster_state import ClusterState
from remote.master.state.job import Job

_CONFIRMED_S = 3.0
"""A circle must last this long. Calls may be on their way, and an idle function's process takes 2 s to end itself."""
_MOST_CIRCLES = 32
_MOST_STEPS_SHOWN = 12
_AWAY = ""
"""Stands for a client that is not attached. It is never suspected."""


class _Suspect(NamedTuple):
    name: str
    verb: str
    """Joins the party to one of those in `waits_for`, in a sentence."""
    waits_for: list[str]
    needs_stuck: list[str]
    """The parties that must all be stuck for this one to be."""
    reports: tuple[int, ...]


class Deadlocks:
    def __init__(self, state: ClusterState, loans: Loans) -> None:
        self._state, self._jobs, self._manager, self._loans = state, state.jobs, state.manager, loans
        self._activities = state.jobs.sharing.activities
        self._seen: dict[str, tuple[object, float]] = {}
        """For each request in a circle, the reports that showed that, and since when they have not changed."""

    def check(self) -> None:
        stuck = [reporter for reporter in self._activities.paused if reporter.report.is_stuck]
        awaited = {job.spec.id: job for reporter in stuck for job in self._loans.awaited_requests(reporter)}
        seen, self._seen, now = self._seen, {}, self._state.journal.now
        suspects = self._never_going_on(stuck) if awaited else {}
        newest = sorted((job for job in awaited.values() if job.spec.id in suspects), key=lambda job: -job.order)
        circles = ((job.spec.id, _circle(job.spec.id, suspects)) for job in newest)
        found = dict(islice(((job_id, circle) for job_id, circle in circles if circle), _MOST_CIRCLES))
        reaches = {job_id: _reached(job_id, suspects) for job_id in found}
        covered: set[str] = set()
        for job_id, circle in found.items():
            # Failing one request may free all that depend on it, so the others are left to wait.
            job, reached = awaited[job_id], reaches[job_id]
            if job_id in covered or any(job_id not in reaches[other] for other in reached & reaches.keys()):
                continue
            covered.update(reached)
            evidence = {party: suspects[party].reports for party in reached}
            before, since = seen.get(job.spec.id, (None, now))
            self._seen[job.spec.id] = evidence, since if before == evidence else now
            if before == evidence and now - since >= _CONFIRMED_S and job.is_live:
                self._jobs.refuse(job, _describe(circle, suspects))

    def _never_going_on(self, stuck: list[Reporter]) -> dict[str, _Suspect]:
        members: dict[str, list[str]] = {}
        parties = {reporter.job or reporter.client.greeting.client: reporter for reporter in stuck}
        found = {party: self._suspect(party, reporter, members) for party, reporter in parties.items()}
        suspects = {party: suspect for party, suspect in found.items() if suspect}
        needed = {party for suspect in suspects.values() for party in suspect.needs_stuck}
        queued = [self._jobs.queued[party] for party in sorted(needed) if self._manager.is_waiting(party)]
        while True:
            holders: dict[ResourceRequest, list[str]] = {}
            staying = list(filter(None, map(self._jobs.running.get, suspects)))
            for job in queued:
                shape = self._jobs.request_of(job).shape
                if shape not in holders:
                    may_lend = {each.spec.id: each.user == job.user for each in staying}
                    holders[shape] = self._manager.held_up_by(shape, may_lend)
                suspects.pop(job.spec.id, None)
                if holders[shape]:
                    verb = f"needs {job.resources}, but lacks what is held by"
                    suspects[job.spec.id] = _Suspect(_name(job), verb, holders[shape], [], ())
            queued = [job for job in queued if job.spec.id in suspects]
            cleared = [party for party, each in suspects.items() if not all(map(suspects.get, each.needs_stuck))]
            if not cleared:
                return suspects
            for party in cleared:
                del suspects[party]

    def _suspect(self, party: str, reporter: Reporter, members: dict[str, list[str]]) -> _Suspect | None:
        job, program = self._jobs.running.get(reporter.job), reporter.client.program
        reporters = self._activities.of_job(job) if job else [reporter]
        if not all(each.state == "paused" and each.report.is_stuck for each in reporters):
            return None
        if job and (job.is_ending or self._activities.uses_cpus(job) or self._manager.is_preempted(party)):
            return None
        reports = tuple(each.order for each in reporters)
        awaits = [other for each in reporters for other in each.report.awaits]
        if awaits:
            if any(self._is_idle(other) for other in awaits):  # The call or its reply is on its way.
                return None
            # A pool is not blocked on the actors that it would grow by, but one that started could do its work.
            made = [self._jobs.by_client.get(each.client.greeting.client, {}) for each in reporters]
            requests = [other for jobs in made for other in jobs if other in self._jobs.queued]
            name = _name(job) if job else f"the program {reporter.client.greeting.script}".strip()
            return _Suspect(name, "waits for", awaits, awaits + requests, reports)
        if job is None or job.spec.name is not None or job.spec.detached:  # Another program may end such an actor.
            return None
        if program not in members:
            members[program] = self._parties_of(program)
        creators = [each for each in self._activities.of_program(program) if each.client.greeting.client == job.client]
        keepers = [each.job or job.client for each in creators]
        if not keepers:
            return None
        return _Suspect(_name(job), "is idle, and is kept by", keepers, members[program], reports)

    def _is_idle(self, job_id: str) -> bool:
        job = self._jobs.running.get(job_id)
        return job is not None and not self._activities.awaited_by(job)

    def _parties_of(self, program: str) -> list[str]:
        """Any part of a program may have the handle of one of its actors, and end that actor."""
        jobs = [job.spec.id for job in self._jobs.live() if (job.program or job.spec.id) == program]
        clients = [client for client in self._state.clients.values() if client.program == program]
        attached = [self._activities.by_peer.get(client.peer) if client.peer else None for client in clients]
        return jobs + [(each.job or each.client.greeting.client) if each else _AWAY for each in attached]


def _name(job: Job) -> str:
    return f"{job.kind} {job.title}"


def _reached(start: str, suspects: dict[str, _Suspect]) -> set[str]:
    reached = {start}
    for party in (order := [start]):
        new = {*suspects[party].waits_for, *suspects[party].needs_stuck} - reached
        reached |= new
        order += new
    return reached


def _circle(start: str, suspects: dict[str, _Suspect]) -> list[str]:
    """Return the shortest circle through `start`, beginning there. A party that only waits behind one has none."""
    came_from: dict[str, str] = {}
    frontier = deque([start] if start in suspects else [])
    while frontier:
        party = frontier.popleft()
        for other in suspects[party].waits_for:
            if other == start:
                circle = [party]
                while circle[-1] != start:
                    circle.append(came_from[circle[-1]])
                return circle[::-1]
            if other not in came_from:
                came_from[other] = party
                frontier.append(other)
    return []


def _describe(circle: list[str], suspects: dict[str, _Suspect]) -> str:
    """Complete the sentence "The job ..."."""
    steps = [
        f"{suspects[party].name} {suspects[party].verb} {suspects[following].name}"
        for party, following in zip(circle, circle[1:] + circle[:1], strict=True)
    ]
    if len(steps) > _MOST_STEPS_SHOWN:
        half = _MOST_STEPS_SHOWN // 2
        steps[half:-half] = [f"and so on, {len(steps) - 2 * half} more times"]
    advice = "Only CPUs are lent. Free the rest first, for example with remote.destroy, or ask for less"
    return f"can never start, because of a deadlock: {'; '.join(steps)}. {advice}"
