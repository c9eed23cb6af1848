"""Turns grants into processes, and keeps track of them."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import psutil

from remote.access import find_master
from remote.credentials import tokens
from remote.credentials.tokens import Token
from remote.files import bundle
from remote.files.blobs import BlobFolder
from remote.home import locations
from remote.job_protocol import messages as job_messages
from remote.protocol import messages as m
from remote.protocol.records import Ending, Place, Principal, Report, printable
from remote.resources import format_size
from remote.transport.event_loop import EventLoop
from remote.worker.containers import run_arguments
from remote.worker.containers.engine import Engine
from remote.worker.disk.bundles import Bundles
from remote.worker.disk.job_folders import JobFolders
from remote.worker.gpu_sharing.manager import GpuSharing
from remote.worker.jobs import start_deadlines
from remote.worker.jobs.actor_process import ActorProcess
from remote.worker.jobs.command_process import CommandProcess
from remote.worker.jobs.process import JobProcess
from remote.worker.jobs.templates import JOB_VARIABLES, Template, Templates, thread_count, thread_variables
from remote.worker.machine import gpu_inventory
from remote.worker.machine.sampler import Subject
from remote.worker.options import WorkerOptions
from remote.worker.state import AttemptId, WorkerState

log = logging.getLogger(__name__)

T = TypeVar("T")

_PRIVATE_MOUNT = "/work"
_SLURM_DOUBT_S = 2.0
"""Slurm signals all processes of an allocation that ends, in any order. A job that dies first is lost, not at fault."""


class Site(NamedTuple):
    """What all jobs of one worker have in common."""

    access: find_master.Access
    options: WorkerOptions
    folder: Path
    socket_folder: Path
    bind_host: str


class Runner:
    """Reports to `state`, then calls `on_report`; `on_log` says that a job's log has grown or ended."""

    def __init__(
        self,
        loop: EventLoop,
        site: Site,
        state: WorkerState,
        on_report: Callable[[Report], None],
        on_log: Callable[[str], None],
    ) -> None:
        self._loop, self.site, self._state = loop, site, state
        self._on_report, self._on_log = on_report, on_log
        self.processes: dict[str, JobProcess] = {}
        """By job. The master never lets two attempts of a job overlap on one worker."""
        self.principals: list[Principal] = []
        self.folders = JobFolders(locations.private_folder(site.folder / "jobs"))
        self.templates = Templates(loop, site.options.preload, site.socket_folder)
        blobs = BlobFolder(locations.private_folder(site.folder / "bundles"))
        self.bundles = Bundles(loop, blobs, site.access, lambda digest: digest in self.blobs_in_use())
        self.engine = Engine(loop, locations.private_folder(site.folder / "containers"))
        self.gpu_sharing = GpuSharing(loop, state.settings)
        self.starts = start_deadlines.StartDeadlines(state.spec.hostname, self._tell_user)
        self._received = 0
        """By the downloads, at the last tick."""
        self._keeperless: list[JobProcess] = []
        self._next_in_line: list[tuple[list[JobProcess], Callable[[], None]]] = []
        """Starts that wait for low jobs to be gone."""

    def blobs_in_use(self) -> set[str]:
        return {digest for process in list(self.processes.values()) for digest in process.launch.spec.blobs}

    def subjects(self) -> list[Subject]:
        """Safe from the sampler's thread."""
        return [
            Subject.of(process, self.engine.abilities, partial(self._excess, process))
            for process in list(self.processes.values())
            if process.keeper_pid
        ]

    def tick(self, elapsed_s: float) -> None:
        self.starts.tick(elapsed_s)
        self.templates.tick(elapsed_s, start_deadlines.STEP_S)
        self._received = self.bundles.received

    def _downloads_are_excused(self) -> bool:
        """Neither a slow link nor a master that is away is a reason to fail a job."""
        return self.bundles.received != self._received or self._state.phase != "registered"

    def _tell_user(self, process: JobProcess, text: str) -> None:
        """Of a job that has no log yet."""
        log.warning("job %s: %s", process.id[0], text)
        with contextlib.suppress(OSError):
            process.open_log(self.folders.create(*process.id, process.launch.user))
            process.remark(text)

    def _excess(self, process: JobProcess, used: int) -> None:
        limit = format_size(process.launch.grant.memory)
        ending = Ending(
            "crashed", f"was killed for using {format_size(used)} of memory, over its max_memory of {limit}"
        )
        self._loop.post(process.kill, ending)

    def start(self, launch: m.Launch) -> None:
        self.processes[launch.spec.id] = process = (CommandProcess if launch.spec.command else ActorProcess)(
            self._loop, launch, self
        )
        if self._state.spec.origin.startswith("slurm:"):
            process.doubt_s = _SLURM_DOUBT_S

        def abort(why: object) -> None:
            process.abort(Ending("not_started", printable(f"could not be started: {why}")))

        def step(action: Callable[[T], None]) -> Callable[[T], None]:
            """Whatever goes wrong must end the job, or its callers would wait for ever."""

            def guarded(outcome: T) -> None:
                try:
                    if not process.gone:
                        action(outcome)
                except Exception as error:
                    abort(f"on {self._state.spec.hostname}: {error}")

            return guarded

        def fetch_blobs(_: None) -> None:
            self.starts.begin(process, "its shipped files", self._downloads_are_excused)
            self.bundles.require(launch.spec.blobs, with_blobs)

        @step
        def with_blobs(error: str) -> None:
            if error:
                abort(error)
            else:
                self.starts.begin(process, "its interpreter to import its modules")
                self.templates.find(launch.spec, with_template)

        @step
        def with_template(template: Template | str) -> None:
            if isinstance(template, Template):
                self.starts.begin(process, "its process to start")
                folder = self.folders.create(launch.spec.id, launch.attempt, launch.user)
                note = self._spawn_note(launch, folder)
                if isinstance(process, CommandProcess):
                    self._add_program(note, process)
                self.gpu_sharing.prepare(process, note)
                process.spawn(template, note, folder)
            else:
                abort(template)

        blocking_jobs = [self.processes[job] for job in launch.preempts if job in self.processes]
        self.starts.await_preemption(process, blocking_jobs)
        self._next_in_line.append((blocking_jobs, partial(step(fetch_blobs), None)))
        self._start_unblocked()

    def _start_unblocked(self) -> None:
        waiting, self._next_in_line = self._next_in_line, []
        for blocking_jobs, begin in waiting:
            if all(process.gone for process in blocking_jobs):
                begin()
            else:
                self._next_in_line.append((blocking_jobs, begin))

    def stop(self, attempt: AttemptId, ending: Ending) -> None:
        if (process := self.processes.get(attempt[0])) and process.id == attempt:
            process.stop(ending)

    def admit(self, principals: list[Principal]) -> None:
        before = {job: self._keys(process.launch.user) for job, process in self.processes.items()}
        self.principals = principals
        for job, process in list(self.processes.items()):
            if isinstance(process, ActorProcess) and (keys := self._keys(process.launch.user)) != before[job]:
                process.tell(job_messages.Keys(keys))

    def _keys(self, user: str) -> list[bytes]:
        return [key for who in self.principals if who.role == "owner" or who.user == user for key in who.keys]

    def _gpus(self, launch: m.Launch) -> tuple[int, ...]:
        granted = {share.uuid for share in launch.grant.gpus}
        return tuple(sorted(gpu.index for gpu in self._state.spec.gpus if gpu.uuid in granted))

    def _ipc(self, launch: m.Launch) -> bytes:
        return os.fsencode(self.site.socket_folder / f"{launch.spec.id}.{launch.attempt}")

    def _spawn_note(self, launch: m.Launch, folder: Path) -> job_messages.Spawn:
        site, spec = self.site, launch.spec
        gpus = ",".join(map(str, self._gpus(launch)))
        env = {
            "CUDA_VISIBLE_DEVICES": gpu_inventory.for_cuda(self._state.spec.gpus, launch.grant, self._state.load.gpus),
            "XPARL_ADDRESS": str(site.access.address),
            "XPARL_ATTEMPT": str(launch.attempt),
            "XPARL_JOB_ID": spec.id,
            "XPARL_JOB_GPUS": gpus,
            "XPARL_JOB_IP": self._state.spec.ip,
            "XPARL_JOB_BUNDLE": "" if spec.follows_client else spec.bundle or "",
            find_master.JOB_TOKEN: Token("user", site.access.token.master_key, launch.secret).reveal(),
            find_master.JOB_CALL_SECRET: launch.call_secret.hex(),
        }
        blobs = self.bundles.blobs.folder
        shipped = os.fsencode(blobs / spec.bundle) if spec.bundle else b""
        return job_messages.Spawn(
            job=spec.id,
            attempt=launch.attempt,
            label=spec.name or spec.label,
            env=[(name.encode(), value.encode()) for name, value in env.items()],
            folder=os.fsencode(folder / "files"),
            claim=os.fsencode(self.folders.claim(spec.id, launch.attempt)),
            cwd=spec.cwd,
            bundle=b"" if spec.follows_client else shipped,
            named_files=shipped if spec.follows_client else b"",
            code=os.fsencode(blobs / spec.code) if spec.code else b"",
            constructor=os.fsencode(blobs / spec.constructor) if spec.constructor else b"",
            concurrency=spec.interface.concurrency,
            ipc=self._ipc(launch),
            bind_host=site.bind_host,
            ports=site.options.ports,
            listener_secret=b"" if spec.command else tokens.new_secret(),
            keys=self._keys(launch.user),
            settings=self._state.settings,
        )

    def _add_program(self, note: job_messages.Spawn, process: CommandProcess) -> None:
        spec = process.launch.spec
        assert spec.command
        process.claim_port(self.site.options.ports)
        note.env += [*JOB_VARIABLES.items(), (b"XPARL_ITEM", spec.command.item)]
        if process.port:
            note.env.append((b"XPARL_PORT", b"%d" % process.port))
        note.keys = []
        digest = spec.command.environment
        note.program = job_messages.CommandProgram(
            argv=spec.command.argv,
            environment=os.fsencode(self.bundles.blobs.folder / digest) if digest else b"",
            threads=thread_variables(thread_count(spec)),
            env=list(spec.env),
            port=process.port,
            resumes=process.launch.resumes,
        )
        if spec.command.image:
            self._contain(note, note.program, process)

    def _contain(self, note: job_messages.Spawn, program: job_messages.CommandProgram, process: CommandProcess) -> None:
        """The job's variables go to the container. The engine gets the worker's, which say where its store is."""
        launch = process.launch
        assert launch.spec.command
        if not self.engine.name:
            raise OSError("there is no container engine")
        gpus = self._gpus(launch)
        plan = run_arguments.plan(
            record=self.engine.record_path(f"xparl-{note.job}-{note.attempt}-{self._state.spec.id}"),
            abilities=self.engine.abilities,
            command=launch.spec.command,
            grant=launch.grant,
            gpus=[gpu for gpu in self._state.spec.gpus if gpu.index in gpus],
            env=job_messages.heritable(dict(program.threads) | dict(program.env)) | dict(note.env),
            folder=os.fsdecode(note.cwd or note.folder),
            mounted_at=os.fsdecode(note.cwd) or _PRIVATE_MOUNT,
        )
        process.contain(self.engine, plan)
        note.env = list(plan.passed.items())
        note.program = job_messages.CommandProgram((), b"", [], [], program.port, plan.container, program.resumes)

    def on_listening(self, process: JobProcess, port: int) -> None:
        launch, settings = process.launch, self._state.settings
        ipc = b"" if launch.spec.command else self._ipc(launch)
        place = Place(
            process.pid,
            port,
            ipc,
            self._gpus(launch),
            settings.encrypted,
            settings.connection_timeout_s,
            process.log_offset,
            process.key,
        )
        self.starts.forget(process)
        self.gpu_sharing.add(process)
        self._state.listening(process.id, place)
        self._on_report(self._state.reports[process.id])

    def on_output(self, process: JobProcess) -> None:
        self._on_log(process.id[0])

    def on_ended(self, process: JobProcess, ending: Ending) -> None:
        self._state.ended(process.id, ending)
        self._on_report(self._state.reports[process.id])

    def on_gone(self, process: JobProcess) -> None:
        job = process.id[0]
        self._on_log(job)
        del self.processes[job]
        self.starts.forget(process)
        self.gpu_sharing.remove(process)
        with contextlib.suppress(OSError):
            os.unlink(self._ipc(process.launch))
        self.folders.close(*process.id)
        self._state.gone(process.id)
        self._on_log(job)
        self._on_report(self._state.reports[process.id])
        self._start_unblocked()

    def on_keeper_lost(self, process: JobProcess) -> None:
        self._keeperless.append(process)
        if len(self._keeperless) == 1:
            self._await_strays()

    def _await_strays(self) -> None:
        # A dying keeper's socket closes a moment before its children are handed to us.
        dying = any(_is_running(process.keeper_pid) for process in self._keeperless)
        if self.end_strays() or dying:
            self._loop.later(0.01, self._await_strays)
        else:
            while self._keeperless:
                process = self._keeperless.pop()
                self._remove_shipped_files(process)
                process.finish()

    def _remove_shipped_files(self, process: JobProcess) -> None:
        """In place of its keeper."""
        claim = self.folders.claim(*process.id)
        if (digest := process.launch.spec.bundle) and claim.exists():
            with contextlib.suppress(OSError, ValueError):
                bundle.remove_unchanged(self.bundles.blobs.folder / digest, claim.with_name("files"))

    def end_strays(self) -> bool:
        """Kill and reap inherited children that belong to no live job. Returns whether there were any."""
        own = (
            self.templates.pids()
            | self.engine.pids
            | {process.keeper_pid for process in self.processes.values() if process not in self._keeperless}
        )
        strays = [child for child in psutil.Process().children() if child.pid not in own]
        for stray in strays:
            try:
                stray.kill()
                os.waitpid(stray.pid, os.WNOHANG)
            except (psutil.Error, ChildProcessError):
                continue
        return bool(strays)


def _is_running(pid: int) -> bool:
    try:
        return bool(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
