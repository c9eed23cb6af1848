"""Takes each launched job through the steps of its start, and tracks its processes until they are gone."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import psutil
from msgspec.structs import replace

from remote.files import bundle
from remote.files.blobs import BlobFolder
from remote.home import locations
from remote.job_protocol import messages as job_messages
from remote.protocol import messages as m
from remote.protocol.records import Ending, Place, Principal, Report
from remote.transport.event_loop import EventLoop
from remote.worker.containers.engine import Engine
from remote.worker.disk.bundles import Bundles
from remote.worker.disk.job_folders import JobFolders
from remote.worker.gpu_sharing.manager import GpuSharing
from remote.worker.jobs import spawn_message, start_deadlines
from remote.worker.jobs.actor_process import ActorProcess
from remote.worker.jobs.command_process import CommandProcess
from remote.worker.jobs.process import JobProcess
from remote.worker.jobs.templates import Template, TemplateKey, Templates
from remote.worker.machine.sampler import SampledJob
from remote.worker.packages import request as package_request
from remote.worker.packages.builds import PackageBuilds
from remote.worker.state import AttemptId, WorkerState

log = logging.getLogger(__name__)

_SLURM_SIGTERM_DELAY_S = 2.0
"""Slurm signals the processes of an ending allocation in any order. A job that dies first is lost, not crashed."""


class Runner:
    """Records each change of a job in `state`, then calls `on_report`. `on_log` is called when a log grows or ends."""

    on_job_request: Callable[[m.Launch, job_messages.JobMessage | None, list[int]], None]
    """The worker sets this before the first job starts."""

    def __init__(
        self,
        loop: EventLoop,
        context: spawn_message.JobContext,
        state: WorkerState,
        on_report: Callable[[Report], None],
        on_log: Callable[[str], None],
    ) -> None:
        self._loop, self.context, self._state = loop, context, state
        self._on_report, self._on_log = on_report, on_log
        self.processes: dict[str, JobProcess] = {}
        """The running attempts, by job id. The master never lets two attempts of a job overlap on one worker."""
        self.principals: list[Principal] = []
        self.folders = JobFolders(locations.private_folder(context.folder / "jobs"))
        self.templates = Templates(loop, context.options.preload, context.socket_folder)
        blobs = BlobFolder(locations.private_folder(context.folder / "bundles"))
        self.bundles = Bundles(loop, blobs, context.access, lambda digest: digest in self.blobs_in_use())
        self.engine = Engine(loop, locations.private_folder(context.folder / "containers"))
        package_cache = Path(context.options.package_cache or context.folder / "packages")
        self.packages = PackageBuilds(loop, package_cache, self._write_to_log)
        self.gpu_sharing = GpuSharing(loop, state.settings)
        self.starts = start_deadlines.StartDeadlines(state.spec.hostname, self._tell_user)
        self._received = 0
        """How many bytes of blobs had been downloaded at the last tick."""
        self._keeperless: list[JobProcess] = []
        self._blocked: dict[JobProcess, list[JobProcess]] = {}
        """The jobs that cannot start yet, each with the preempted jobs that must be gone first."""

    def blobs_in_use(self) -> set[str]:
        return {digest for process in list(self.processes.values()) for digest in process.launch.spec.blobs}

    def sampled_jobs(self) -> list[SampledJob]:
        """Describe the running jobs for the sampler, which calls this on its own thread."""
        jobs = []
        for process in list(self.processes.values()):
            grant, command = process.launch.grant, process.launch.spec.command
            contained = bool(command and command.image)
            # The kernel enforces this limit. The sampler would wrongly count the engine's own memory too.
            if contained and self.engine.abilities.limits_memory:
                grant = replace(grant, memory=0)
            if process.keeper_pid:
                on_excess = partial(self._loop.post, process.kill_for_memory)
                jobs.append(SampledJob(process.id[0], process.keeper_pid, grant, on_excess, contained))
        return jobs

    def tick(self, elapsed_s: float) -> None:
        self.starts.tick(elapsed_s)
        self.templates.tick(elapsed_s, start_deadlines.STEP_S)
        self._received = self.bundles.received
        self.packages.tick()

    def _downloads_are_excused(self) -> bool:
        """A job must not fail because its download is slow but progressing, or because the master is unreachable."""
        return self.bundles.received != self._received or self._state.phase != "registered"

    def _tell_user(self, process: JobProcess, text: str) -> None:
        log.warning("job %s: %s", process.id[0], text)
        self._write_to_log(process, f"xparl: {text}\n".encode())

    def _write_to_log(self, process: JobProcess, output: bytes) -> None:
        """Write to the log of a job that has not started, creating the log if need be."""
        with contextlib.suppress(OSError):
            if not process.log:
                process.open_log(self.folders.create(*process.id, process.launch.user))
            process.write_to_log(output)

    def start(self, launch: m.Launch) -> None:
        """Wait for the preempted jobs to go, fetch the blobs, install any packages, and fork from a template."""
        process_class = CommandProcess if launch.spec.command else ActorProcess
        process = self.processes[launch.spec.id] = process_class(self._loop, launch, self)
        if self._state.spec.origin.startswith("slurm:"):
            process.sigterm_delay_s = _SLURM_SIGTERM_DELAY_S
        self._blocked[process] = [self.processes[job] for job in launch.preempts if job in self.processes]
        self.starts.begin(process, "", preempted=self._blocked[process])
        self._start_unblocked()

    def _start_unblocked(self) -> None:
        blocked, self._blocked = self._blocked, {}
        for process, preempted in blocked.items():
            if all(low.gone for low in preempted):
                self._run_step(self._fetch_blobs, process)
            else:
                self._blocked[process] = preempted

    def _run_step(self, step: Callable[..., None], process: JobProcess, *args: Any) -> None:
        """Run one step of a start. Any error must end the job, or its callers would wait for ever."""
        try:
            if not process.gone:
                step(process, *args)
        except Exception as error:
            process.abort(f"on {self._state.spec.hostname}: {error}")

    def _fetch_blobs(self, process: JobProcess) -> None:
        self.starts.begin(process, "its shipped files", self._downloads_are_excused)
        self.bundles.require(process.launch.spec.blobs, partial(self._run_step, self._find_template, process))

    def _find_template(self, process: JobProcess, download_error: str) -> None:
        if download_error:
            process.abort(download_error)
        else:
            next_step = self._install_packages if process.launch.spec.packages else self._spawn
            self.starts.begin(process, "its interpreter to import its modules")
            self.templates.find(process.launch.spec, partial(self._run_step, next_step, process))

    def _install_packages(self, process: JobProcess, template: Template | str) -> None:
        """An actor's packages go on top of the interpreter whose template could have run it without them."""
        if isinstance(template, str):
            process.abort(template)
            return
        spec = process.launch.spec
        if spec.command and spec.command.image:
            process.abort("a job cannot have both packages and an image")
            return
        if spec.command:
            variables_file = self.context.blob_path(spec.command.environment)
            request = package_request.for_command(spec, variables_file, self.templates.default.python)
        else:
            request = package_request.for_actor(spec, template.key.python)
        is_progressing = partial(self.packages.is_progressing, request)
        self.starts.begin(process, "its packages to be installed", is_progressing, timeout_s=start_deadlines.BUILD_S)
        self.packages.require(process, request, partial(self._run_step, self._use_packages, process, template.key))

    def _use_packages(self, process: JobProcess, key: TemplateKey, built: job_messages.Built) -> None:
        if built.error:
            process.abort(f"its packages could not be installed on {self._state.spec.hostname}: {built.error}")
            return
        spec, then = process.launch.spec, partial(self._run_step, self._spawn, process)
        process.packages = built.environment
        self.starts.begin(process, "its interpreter to import its modules")
        if spec.command:  # The template that was found before the build may have been retired since.
            self.templates.find(spec, then)
        else:
            self.templates.find_with_packages(spec, key._replace(packages=built.environment), then)

    def _spawn(self, process: JobProcess, template: Template | str) -> None:
        if isinstance(template, str):  # The text says why no template can run the job.
            process.abort(template)
            return
        self.starts.begin(process, "its process to start")
        launch, claim = process.launch, self.folders.claim(*process.id)
        with_files = bool(launch.spec.bundle or not (launch.spec.command and launch.spec.cwd))
        process.open_log(self.folders.create(*process.id, launch.user, with_files))
        spawn = spawn_message.build(launch, self.context, self._state, claim, self._keys(launch.user))
        if isinstance(process, CommandProcess):
            spawn_message.add_command(spawn, process, self.context, self._state.spec, self.engine)
        self.gpu_sharing.prepare(process, spawn)
        process.spawn(template, spawn)

    def stop(self, attempt: AttemptId, ending: Ending) -> None:
        process = self.processes.get(attempt[0])
        if process and process.id == attempt:
            process.stop(ending)

    def admit(self, principals: list[Principal]) -> None:
        """Store who may call actors, and tell each running actor whose keys have changed."""
        before = {job: self._keys(process.launch.user) for job, process in self.processes.items()}
        self.principals = principals
        for job, process in list(self.processes.items()):
            keys = self._keys(process.launch.user)
            if isinstance(process, ActorProcess) and keys != before[job]:
                process.tell(job_messages.Keys(keys))

    def tell_to_attach(self, attempt: AttemptId) -> None:
        if isinstance(process := self.processes.get(attempt[0]), ActorProcess) and not process.ended:
            process.tell(job_messages.BecomeClient())

    def _keys(self, user: str) -> list[bytes]:
        return [key for who in self.principals if who.role == "owner" or who.user == user for key in who.keys]

    # `JobProcess` calls the `on_` methods.

    def on_listening(self, process: JobProcess, port: int) -> None:
        launch, settings = process.launch, self._state.settings
        ipc = b"" if launch.spec.command else self.context.ipc_path(launch)
        gpus = tuple(sorted(gpu.index for gpu in spawn_message.granted_gpus(self._state.spec, launch)))
        timeout_s = settings.connection_timeout_s
        place = Place(process.pid, port, ipc, gpus, settings.encrypted, timeout_s, process.log_offset, process.key)
        self.starts.forget(process)
        self.gpu_sharing.add(process)
        self._state.listening(process.id, place)
        self._on_report(self._state.reports[process.id])

    def on_output(self, process: JobProcess) -> None:
        self._on_log(process.id[0])

    def on_ended(self, process: JobProcess, ending: Ending) -> None:
        self._state.ended(process.id, ending)
        self._on_report(self._state.reports[process.id])

    def on_gone(self, process: JobProcess, ending: Ending | None) -> None:
        job = process.id[0]
        self._on_log(job)
        del self.processes[job]
        self.starts.forget(process)
        self.packages.release(process)
        self.gpu_sharing.remove(process)
        with contextlib.suppress(OSError):
            os.unlink(self.context.ipc_path(process.launch))
        self.folders.close(*process.id)
        self._state.gone(process.id, ending)
        self._on_log(job)
        self._on_report(self._state.reports[process.id])
        self._start_unblocked()

    def on_keeper_lost(self, process: JobProcess) -> None:
        self._keeperless.append(process)
        if len(self._keeperless) == 1:
            self._await_strays()

    def _await_strays(self) -> None:
        # A dying keeper's socket closes a moment before its children become the worker's.
        dying = any(_is_running(process.keeper_pid) for process in self._keeperless)
        if self.end_strays() or dying:
            self._loop.later(0.01, self._await_strays)
        else:
            while self._keeperless:
                process = self._keeperless.pop()
                self._remove_shipped_files(process)
                process.finish()

    def _remove_shipped_files(self, process: JobProcess) -> None:
        """Remove the job's unchanged inputs, as its keeper would have done."""
        claim = self.folders.claim(*process.id)
        if process.launch.spec.bundle and claim.exists():
            with contextlib.suppress(OSError, ValueError):
                bundle.remove_unchanged(
                    self.bundles.blobs.folder / process.launch.spec.bundle, claim.with_name("files")
                )

    def end_strays(self) -> bool:
        """Kill and reap the adopted child processes that belong to no live job. Return whether there were any."""
        keepers = {process.keeper_pid for process in self.processes.values() if process not in self._keeperless}
        own = self.templates.pids() | self.engine.pids | self.packages.pids | keepers
        strays = [child for child in psutil.Process().children() if child.pid not in own]
        for stray in strays:
            with contextlib.suppress(psutil.Error, ChildProcessError):
                stray.kill()
                os.waitpid(stray.pid, os.WNOHANG)
        return bool(strays)


def _is_running(pid: int) -> bool:
    try:
        return bool(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
