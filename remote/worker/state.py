"""The worker's state machine. Events go in, and actions come out of `take`. It does no I/O and reads no clock.

A worker cannot tell a dead master from a broken connection, so its jobs run on until a master says otherwise.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping
from typing import Literal, NamedTuple

from msgspec.structs import replace

from remote.protocol import messages as m
from remote.protocol.records import PREEMPTED, Ending, Place, Principal, Report, Settings, WorkerLoad, WorkerSpec
from remote.resources import format_duration
from remote.worker.value_ledger import ValueLedger

AttemptId = tuple[str, int]
_FORGOTTEN_REPORTS_KEPT = 2000


class Start(NamedTuple):
    launch: m.Launch


class Stop(NamedTuple):
    attempt: AttemptId
    ending: Ending


class TellToAttach(NamedTuple):
    attempt: AttemptId


class AdmitKeys(NamedTuple):
    """The worker is registered, and must admit these principals' keys."""

    principals: list[Principal]


class Exit(NamedTuple):
    why: str
    failed: bool


Action = m.Message | Start | Stop | TellToAttach | AdmitKeys | Exit


class WorkerState:
    def __init__(self, spec: WorkerSpec, settings: Settings) -> None:
        self.spec, self.settings = spec, settings
        self.phase: Literal["offline", "registering", "purging", "registered"] = "offline"
        self.load = WorkerLoad()
        self.reports: dict[AttemptId, Report] = {}
        """The report of every attempt that is running, or whose end the master has not yet stored."""
        self._forgotten: OrderedDict[AttemptId, Report] = OrderedDict()
        self._in_register: dict[AttemptId, Report] = {}
        """The reports as the last `Register` had them. Those that change before its answer must be sent again."""
        self._purging: set[AttemptId] = set()
        self._leaving: Exit | None = None
        self.values = ValueLedger()
        self._awaits_values = True
        """A leaving worker stays until the owners of its values have moved them."""
        self._epoch = 0
        self._draining = self._has_left = self._cluster_ends = False
        self._unused_s = 0.0
        self._sent_load = self.load
        self._skips = self._skipped = 0
        """How many heartbeats in a row may be left out, and how many have been."""
        self._actions: list[Action] = []

    def take(self) -> list[Action]:
        actions, self._actions = self._actions, []
        return actions

    @property
    def is_leaving(self) -> bool:
        return self._leaving is not None

    @property
    def why_closed(self) -> str:
        """Why the worker wants to be rid of its values, or an empty text."""
        if self._leaving:
            return "" if self._cluster_ends else "is leaving"
        return "is draining" if self._draining else ""

    def report_of(self, attempt: AttemptId) -> Report | None:
        return self.reports.get(attempt) or self._forgotten.get(attempt)

    def validate(self, processes: Mapping[AttemptId, bool]) -> None:
        """Check the reports once all actions are carried out. `processes` says whether each attempt has ended."""
        believed = {attempt: report.ending is not None for attempt, report in self.reports.items() if not report.gone}
        assert believed == processes, f"reports and processes differ: {sorted(believed.items() ^ processes.items())}"

    # The connection

    def connected(self) -> None:
        if not self._leaving:
            self._register()

    def disconnected(self) -> None:
        self.phase = "offline"

    def tick(self, elapsed_s: float) -> None:
        """Leave after the idle timeout if there is no master. A master decides that itself, as it may send a job."""
        unused = self.phase != "registered" and not any(map(self._is_running, self.reports))
        self._unused_s = self._unused_s + elapsed_s if unused else 0.0
        timeout_s = self.spec.idle_timeout_s
        if timeout_s and self._unused_s >= timeout_s + self.settings.worker_timeout_s:
            self.leave(f"left after {format_duration(timeout_s)} with no job and no master")

    def heartbeat(self, clients: list[str], may_skip: bool = True) -> None:
        if self.phase != "registered":
            return
        if may_skip and self._skipped < self._skips and _decisive(self._sent_load) == _decisive(self.load):
            self._skipped += 1
        else:
            self._sent_load, self._skipped = self.load, 0
            self._actions.append(m.Heartbeat(self.load, clients, skips=self._skips))

    def handle(self, message: m.Message) -> None:
        match message:
            case m.Registered() if self.phase == "registering":
                self.phase, self.settings = "registered", message.settings
                self._actions.append(AdmitKeys(message.principals))
                sent, self._in_register = self._in_register, {}
                self._actions += [m.Reported(report) for key, report in self.reports.items() if sent.get(key) != report]
            case m.Purge() if self.phase == "registering":
                self.phase, self._purging = "purging", set(message.attempts)
                for attempt in message.attempts:
                    self._stop(attempt, Ending("lost", "was given up on while its worker was out of reach"))
                self._resume_if_jobs_gone()
            case m.Rejoin() if self.phase == "registered" and not self._leaving:
                self._register()
            case m.Launch() if self.phase == "registered":
                self._launch(message)
            case m.Kill():
                ending = PREEMPTED if message.preempted else Ending("cancelled", message.why)
                self._stop((message.job, message.attempt), ending)
            case m.AttachActor() if self._is_running((message.job, message.attempt)):
                self._actions.append(TellToAttach((message.job, message.attempt)))
            case m.SkipHeartbeats():
                self._skips = message.count
            case m.Drain():
                self._draining = message.draining
            case m.Dismiss():
                self.leave(message.why)
            case m.Forget():
                self._forget((message.job, message.attempt))
            case m.Principals():
                self._actions.append(AdmitKeys(message.principals))
            case m.Closing():
                self._cluster_ends = True
                self.stop_awaiting_values()
                ending = Ending("cancelled", "was ended because the cluster was stopped")
                self.leave("was stopped with its cluster", ending)
            case m.Refused() if message.fatal or self.phase == "registering":
                self.leave(f"was refused: {message.text}", failed=True)

    def leave(self, why: str, ending: Ending | None = None, failed: bool = False) -> None:
        """End every job, then exit. `why` completes "The worker ..."."""
        if self._leaving is None:
            self._leaving = Exit(why, failed)
            self.sampled(self.load)
            self.heartbeat([])
            for attempt in list(self.reports):
                self._stop(attempt, ending or Ending("lost", f"was lost: its worker on {self.spec.hostname} {why}"))
            self._resume_if_jobs_gone()

    def stop_awaiting_values(self) -> None:
        was_awaiting, self._awaits_values = self._awaits_values, False
        if self._leaving and was_awaiting:
            self._resume_if_jobs_gone()

    def sampled(self, load: WorkerLoad) -> None:
        self.load = replace(load, trouble="is leaving") if self._leaving else load

    # Jobs

    def listening(self, attempt: AttemptId, place: Place) -> None:
        self._report(replace(self.reports[attempt], place=place))

    def ended(self, attempt: AttemptId, ending: Ending) -> None:
        self._report(replace(self.reports[attempt], ending=ending))

    def gone(self, attempt: AttemptId, ending: Ending | None = None) -> None:
        report = self.reports[attempt]
        self._report(replace(report, ending=report.ending or ending, gone=True))
        self._resume_if_jobs_gone()

    def _launch(self, launch: m.Launch) -> None:
        attempt = launch.spec.id, launch.attempt
        if known := self.report_of(attempt):  # A master that lost records in a power cut would wait for ever.
            self._actions.append(m.Reported(known))
        elif not self._leaving:  # Once the worker has left, the master counts the attempt as lost.
            if launch.preempts:
                for other in self.reports:
                    if other[0] in launch.preempts:
                        self._stop(other, PREEMPTED)
            self.reports[attempt] = Report(*attempt)
            self._actions.append(Start(launch))

    def _stop(self, attempt: AttemptId, ending: Ending) -> None:
        if self._is_running(attempt):
            self._actions.append(Stop(attempt, ending))

    def _forget(self, attempt: AttemptId) -> None:
        if attempt in self.reports and self.reports[attempt].gone:
            self._forgotten[attempt] = self.reports.pop(attempt)
            if len(self._forgotten) > _FORGOTTEN_REPORTS_KEPT:
                self._forgotten.popitem(last=False)

    @property
    def _has_values_to_move(self) -> bool:
        return self._awaits_values and bool(self.values.entries)

    def _is_running(self, attempt: AttemptId) -> bool:
        return attempt in self.reports and not self.reports[attempt].gone

    def _report(self, report: Report) -> None:
        self.reports[report.job, report.attempt] = report
        if self.phase == "registered":
            self._actions.append(m.Reported(report))

    def _register(self) -> None:
        self._skips = 0  # The next master may have a shorter timeout.
        self.phase, self._epoch, self._in_register = "registering", self._epoch + 1, dict(self.reports)
        self._actions.append(m.Register(self.spec, self._epoch, list(self.reports.values()), self.load, self._draining))

    def _resume_if_jobs_gone(self) -> None:
        """Exit, or register again, once the jobs that stood in the way of that are gone."""
        if self._leaving:
            if not (self._has_left or any(map(self._is_running, self.reports)) or self._has_values_to_move):
                self._has_left = True
                self._actions += [m.Leave(self._leaving.why[:1000], self._leaving.failed), self._leaving]
        elif self.phase == "purging" and not any(map(self._is_running, self._purging)):
            self._register()


def _decisive(load: WorkerLoad) -> WorkerLoad:
    """Leave out the figures that always change, and that the master only shows."""
    gpus = tuple(replace(gpu, utilisation=None, temperature=None) for gpu in load.gpus)
    return replace(load, cpu_percent=0.0, memory_used=0, gpus=gpus)
