"""Answers what clients ask of a worker directly, without the master: jobs' ends, logs, files and stacks."""

from __future__ import annotations

import random
import resource
import shutil
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import psutil

from remote._version import VERSION
from remote.protocol import messages as m
from remote.protocol.error_codes import Refusal
from remote.protocol.records import Ending, Principal, Report, printable
from remote.system import host
from remote.transport.event_loop import EventLoop
from remote.transport.listener import Listener, Peer
from remote.worker.disk.job_log import JobLog
from remote.worker.file_requests import FileRequests
from remote.worker.jobs.actor_process import ActorProcess
from remote.worker.jobs.command_process import CommandProcess
from remote.worker.jobs.log_backpressure import LogBackpressure
from remote.worker.machine import sampler
from remote.worker.runner import Runner
from remote.worker.state import WorkerState
from remote.worker.values.peer_requests import AboutValues, PeerValueRequests

_STACK_DELAY_S = 0.2
_PROBE_S = 5.0
_AboutFiles = m.ListFiles | m.ReadFile | m.Fetched | m.Discard
_AboutJob = m.Watch | m.Unwatch | m.LogTaken | m.Kill | m.ReadLog | m.Inspect | _AboutFiles


def _refused(error: Exception) -> m.Refused:
    if isinstance(error, Refusal):
        return m.Refused(error.code, error.text)
    is_missing = isinstance(error, FileNotFoundError | NotADirectoryError)
    return m.Refused("not_found" if is_missing else "internal", printable(str(error)))


def _is_listened_on(port: int) -> bool:
    """Look in the kernel's table, since a trial connection could use up a server that accepts only one."""
    sockets = psutil.net_connections("tcp")
    return any(each.status == psutil.CONN_LISTEN and each.laddr[1:] == (port,) for each in sockets)


def _read_log(log: JobLog, message: m.ReadLog, has_ended: bool) -> m.Log:
    pieces, offset = log.read(message.offset if message.tail is None else log.tail_offset(message.tail))
    return m.Log(message.job, pieces, offset, final=has_ended and offset >= log.end)


@dataclass
class _Watch:
    attempt: int
    client: str | None
    offset: int
    wants_log: bool
    log_in_flight: bool = False


class ClientRequests:
    """The handler of the worker's listener. The worker sets the attributes below before the first message."""

    listener: Listener
    runner: Runner
    state: WorkerState
    sampler: sampler.Sampler
    files: FileRequests
    values: PeerValueRequests

    def __init__(self, loop: EventLoop) -> None:
        self._loop = loop
        self._principals: dict[bytes, Principal] = {}
        self._watches: dict[str, dict[Peer, _Watch]] = {}
        self._backpressure = LogBackpressure(loop, lambda: self.state.settings)

    def admit(self, principals: list[Principal]) -> None:
        self._principals = {key: who for who in principals if who.role != "worker" for key in who.keys}
        for peer in {peer for watches in self._watches.values() for peer in watches}:
            if not self.admits(peer.key):
                self.on_disconnect(peer)

    def clients(self) -> list[str]:
        clients = {watch.client for watches in self._watches.values() for watch in watches.values()}
        return sorted(filter(None, clients))

    def admits(self, key: bytes) -> bool:
        return key in self._principals

    def on_disconnect(self, peer: Peer) -> None:
        self._backpressure.on_disconnect(peer)
        self.values.on_disconnect(peer)
        for job in list(self._watches):
            self._unwatch(job, peer)

    def on_message(self, peer: Peer, ref: int, message: m.Message) -> None:
        answer: m.Message | None
        try:
            answer = self._answer(peer, ref, message)
        except (Refusal, OSError, ValueError) as error:
            answer = _refused(error)
        if answer:
            self.listener.send(peer, answer, ref)

    def _answer(self, peer: Peer, ref: int, message: m.Message) -> m.Message | None:
        who = self._principals.get(peer.key)
        if who is None:
            return m.REVOKED
        if isinstance(message, m.Examine):
            return self._health()
        if isinstance(message, m.ListFolders):
            self._answer_on_thread(peer, ref, partial(self.files.list_folders, message.prefix, who))
            return None
        if isinstance(message, AboutValues):
            return self.values.answer(peer, ref, who, message)
        if not isinstance(message, _AboutJob):
            raise Refusal("invalid", f"a worker takes no {type(message).__name__} message")
        job = message.job
        process = self.runner.processes.get(job)
        if work := self._disk_work(message, job):
            self._answer_on_thread(peer, ref, lambda: self._check_rights(peer, job) or work())
            return None
        if refusal := self._check_rights(peer, job):
            return refusal
        match message:
            case m.Watch():
                self._watch(peer, message)
            case m.Unwatch():
                self._unwatch(job, peer)
            case m.LogTaken() if watch := self._watches.get(job, {}).get(peer):
                watch.log_in_flight = False
                self.on_log(job)
            case m.Kill():
                self.runner.stop((job, message.attempt), Ending("cancelled", message.why[:1000]))
            case m.ReadLog():
                if message.hold and process:
                    self._backpressure.on_read(process, peer, message.offset)
                return _read_log(self._log(job), message, has_ended=process is None)
            case m.Inspect():
                self._inspect(peer, ref, message)
        return None

    def _disk_work(self, message: m.Message, job: str) -> Callable[[], m.Message] | None:
        """Return the function that answers, if it needs a thread. A log's follower is served on the loop, for speed."""
        process = self.runner.processes.get(job)
        match message:
            case m.ReadLog() if not message.hold and (process is None or message.tail):
                log = process.log.snapshot() if process and process.log else None
                return lambda: _read_log(log or JobLog(self.runner.folders.root / job), message, process is None)
            case m.ListFiles():
                return partial(self.files.list_files, message)
            case m.Fetched():
                return partial(self.files.note_fetched, message)
            case m.Discard():
                return partial(self.files.discard, job)
            case m.ReadFile():
                return lambda: m.FileChunk(self.runner.folders.read(job, message.path, message.offset))
        return None

    def _check_rights(self, peer: Peer, job: str) -> m.Refused | None:
        if self._may_see(peer, job):
            return None
        return m.Refused("forbidden", f"job {job} belongs to {self._user_of(job)}")

    def _user_of(self, job: str) -> str | None:
        process = self.runner.processes.get(job)
        return process.launch.user if process else self.runner.folders.user_of(job)

    def _may_see(self, peer: Peer, job: str) -> bool:
        who = self._principals.get(peer.key)
        return who is not None and (who.role == "owner" or self._user_of(job) in (None, who.user))

    # Watches, which push a job's output and its end to clients

    def _watchers(self, job: str) -> list[tuple[Peer, _Watch]]:
        """Rights are checked at each use, since a watch can arrive before the job does and its user is known."""
        return [(peer, watch) for peer, watch in self._watches.get(job, {}).items() if self._may_see(peer, job)]

    def _watch(self, peer: Peer, message: m.Watch) -> None:
        job, watches = message.job, self._watches.setdefault(message.job, {})
        sent = watches[peer].offset if peer in watches else 0  # Output that was sent may not have arrived yet.
        offset = message.log_offset
        watches[peer] = _Watch(message.attempt, message.client, max(offset or 0, sent), offset is not None)
        self.on_log(job)
        report = self.state.report_of((job, message.attempt))
        if report and report.ending:
            self.listener.send(peer, m.Reported(report))

    def _unwatch(self, job: str, peer: Peer) -> None:
        watches = self._watches.get(job, {})
        watches.pop(peer, None)
        if not watches:
            self._watches.pop(job, None)

    def on_report(self, report: Report) -> None:
        for peer, watch in self._watchers(report.job):
            if report.ending and watch.attempt == report.attempt:
                self.listener.send(peer, m.Reported(report))

    def on_log(self, job: str) -> None:
        if process := self.runner.processes.get(job):
            self._backpressure.on_output(process)
        else:
            self._backpressure.forget(job)
        for peer, watch in self._watchers(job):
            if watch.wants_log and not watch.log_in_flight:
                log = self._log(job)
                pieces, offset = log.read(watch.offset)
                final = job not in self.runner.processes and offset >= log.end
                if pieces or final:
                    watch.offset, watch.wants_log, watch.log_in_flight = offset, not final, True
                    self.listener.send(peer, m.Log(job, pieces, offset, final))

    def _log(self, job: str) -> JobLog:
        process = self.runner.processes.get(job)
        return (process and process.log) or JobLog(self.runner.folders.root / job)

    # Requests that get one answer

    def _answer_on_thread(self, peer: Peer, ref: int, work: Callable[[], m.Message]) -> None:
        """On the event loop, a big folder or a slow disk would hold up every job's start, output and end."""

        def run() -> None:
            try:
                answer = work()
            except Exception as error:  # The client must get an answer, whatever fails.
                answer = _refused(error)
            self._loop.post(self.listener.send, peer, answer, ref)

        threading.Thread(target=run, name="xparl-files", daemon=True).start()

    def _inspect(self, peer: Peer, ref: int, message: m.Inspect) -> None:
        process = self.runner.processes.get(message.job)
        if process is None or not process.keeper_pid or process.ended:
            raise Refusal("conflict", f"job {message.job} is not running")
        processes = sampler.ProcessTree().descendants(process.keeper_pid)
        activity = m.Activity(sampler.cpu_seconds_of(processes), sampler.memory_of(processes), 0, "", 0.0)
        if isinstance(process, CommandProcess):
            if message.stack:
                raise Refusal("invalid", f"job {message.job} is a command, and stacks are for actors")
            activity.serving_port = process.port if _is_listened_on(process.port) else 0
            self.listener.send(peer, activity, ref)
            return
        assert isinstance(process, ActorProcess) and process.gauge
        activity.calls, activity.method, activity.method_s = process.gauge.read()

        def answer() -> None:
            activity.stack = process.stacks() if message.stack else ""
            self.listener.send(peer, activity, ref)

        if message.stack:
            process.request_stacks()
        self._loop.later(_STACK_DELAY_S if message.stack else 0, answer)

    def _open_probe_port(self) -> list[int]:
        """Listen for a few seconds on a job's port, so that a client can test reaching it while no job runs."""
        context = self.runner.context
        first, last = context.options.ports
        for port in random.sample(range(first, last + 1), min(last + 1 - first, 50)):
            try:
                probe = socket.create_server((context.bind_host if context.bind_host == host.LOOPBACK else "", port))
            except OSError:
                continue
            self._loop.later(_PROBE_S, probe.close)
            return [probe.getsockname()[1]]
        return []

    def _health(self) -> m.Health:
        places = [report.place for report in self.state.reports.values() if report.place and not report.ending]
        places = [place for place in places if place.ipc]  # Only actors are sure to listen on their ports.
        template = self.runner.templates.get(self.runner.templates.default)
        return m.Health(
            time=time.time(),
            version=VERSION,
            python=template.ready.python_version if template.ready else host.PYTHON_VERSION,
            open_files=resource.getrlimit(resource.RLIMIT_NOFILE)[0],
            disk_free=shutil.disk_usage(self.runner.folders.root).free,
            job_ports=[place.port for place in places[:8]] + self._open_probe_port(),
            port_range=self.runner.context.options.ports,
            silent_gpus=self.sampler.silent_gpus,
        )
