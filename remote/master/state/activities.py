"""What each attached client has last said that its process does. None of it is stored: clients say it anew."""

import itertools
from collections.abc import Collection
from dataclasses import dataclass

from remote.master.state.job import Job
from remote.master.state.journal import Journal
from remote.master.state.members import ClientEntry
from remote.protocol import messages as m
from remote.transport.listener import Peer


@dataclass(eq=False)
class Reporter:
    """One attached client."""

    peer: Peer
    client: ClientEntry
    job: str
    """The job that the client's process is part of, if any."""
    report: m.ProcessActivity
    state: m.ActivityState = "running"
    """The report's state, until a claim has been answered."""
    order: int = 0
    """Numbers all clients' reports in the order of their arrival."""
    level: m.ReportingLevel | None = "off"
    """What the client was last told, or None if it may still obey what it was told over an earlier connection."""


class Activities:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._orders = itertools.count(1)
        self.by_peer: dict[Peer, Reporter] = {}
        self._by_job: dict[str, list[Reporter]] = {}
        self._by_program: dict[str, dict[Reporter, None]] = {}
        self.paused: dict[Reporter, None] = {}
        self.changed: dict[Reporter, None] = {}
        """The clients that have come, gone or reported since the master last looked."""

    def add(self, peer: Peer, client: ClientEntry, job: str) -> None:
        self.forget(peer)
        self.by_peer[peer] = reporter = Reporter(peer, client, job, m.ProcessActivity(0, "running"))
        self._by_program.setdefault(client.program, {})[reporter] = None
        if job:
            self._by_job.setdefault(job, []).append(reporter)
        self.changed[reporter] = None

    def forget(self, peer: Peer) -> None:
        if reporter := self.by_peer.pop(peer, None):
            program = reporter.client.program
            del self._by_program[program][reporter]
            if not self._by_program[program]:
                del self._by_program[program]
            if reporter.job:
                self._by_job[reporter.job].remove(reporter)
                if not self._by_job[reporter.job]:
                    del self._by_job[reporter.job]
            self.paused.pop(reporter, None)
            reporter.state = "running"
            self.changed[reporter] = None

    def forget_job(self, job: str) -> None:
        """The clients of an attempt that is over must not speak for the next attempt."""
        for reporter in list(self._by_job.get(job, ())):
            self.forget(reporter.peer)

    def note(self, peer: Peer, report: m.ProcessActivity) -> None:
        reporter = self.by_peer.get(peer)
        if reporter is None or report.number <= reporter.report.number:
            return
        if not reporter.report.number and reporter.level == "off":
            reporter.level = None
        reporter.report, reporter.state, reporter.order = report, report.state, next(self._orders)
        self.paused.pop(reporter, None)
        if report.state == "paused":
            self.paused[reporter] = None
        self.changed[reporter] = None

    def resume(self, reporter: Reporter) -> None:
        if reporter.state == "claiming":
            reporter.state = "running"
            self._journal.send(reporter.peer, m.Resume(reporter.report.number))

    def set_level(self, reporter: Reporter, level: m.ReportingLevel) -> None:
        if reporter.level != level and self.by_peer.get(reporter.peer) is reporter:
            reporter.level = level
            self._journal.send(reporter.peer, m.ReportActivity(level))

    def of_job(self, job: Job) -> list[Reporter]:
        return self._by_job.get(job.spec.id, [])

    def of_program(self, program: str) -> Collection[Reporter]:
        return self._by_program.get(program, ())

    def is_heard(self, job: Job) -> bool:
        """Whether the master hears from the process that runs the actor's calls, or from any process of a command."""
        return any(job.spec.command or reporter.report.is_actor for reporter in self.of_job(job))

    def uses_cpus(self, job: Job) -> bool:
        """Whether the job may be running. It is, unless it has said otherwise."""
        states = {reporter.state for reporter in self.of_job(job)}
        return "running" in states or states <= {"asleep"} or not self.is_heard(job)

    def claim_order(self, job: Job) -> int:
        """Return the order of the job's oldest unanswered claim, or 0 if it has none."""
        return min((reporter.order for reporter in self.of_job(job) if reporter.state == "claiming"), default=0)

    def awaited_by(self, job: Job) -> list[str]:
        return [other for each in self.of_job(job) if each.state == "paused" for other in each.report.awaits]
