"""Keeps the templates that jobs are forked from: one for each interpreter, thread count and environment in use."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from remote._version import VERSION
from remote.calls import ranks
from remote.home import subprocesses
from remote.job_protocol import messages as job_messages
from remote.protocol.messages import PROTOCOL
from remote.protocol.records import JobSpec, printable
from remote.resources import UNIT, format_duration
from remote.shipping import packages, project
from remote.system import host
from remote.system.linux import memory_file
from remote.transport.event_loop import EventLoop
from remote.worker.jobs.keepers import KeeperPool
from remote.worker.jobs.preforked_template import PreforkedTemplate

_MODULE = "remote.job.template"
_THREAD_VARIABLES = (b"OMP_NUM_THREADS", b"MKL_NUM_THREADS", b"OPENBLAS_NUM_THREADS")
JOB_VARIABLES = {b"XPARL": b"True", b"CUDA_DEVICE_ORDER": b"PCI_BUS_ID"}
"""NVML numbers GPUs by their bus, and CUDA does the same only if it is told to."""
PRELOADED_FOR_ACTORS = "?remote.job.actor.main", "?numpy.random"
_MOST_TEMPLATES = 5
_IDLE_SWEEPS = 5


class TemplateKey(NamedTuple):
    python: str
    threads: int
    """With 0, the libraries choose their own thread counts."""
    env: tuple[tuple[bytes, bytes], ...] = ()
    bare: bool = False
    """A bare template preloads nothing, so it forks faster. Commands use one."""
    packages: bytes = b""
    """The virtual environment, on top of `python`, that the template runs in."""


_FOR_COMMANDS = TemplateKey(sys.executable, 0, bare=True)


class Template:
    """One template process. `when_ready` and `fork` always call back, even if it has failed, as `error` then says."""

    def __init__(
        self,
        loop: EventLoop,
        key: TemplateKey,
        preload: Sequence[str],
        socket_folder: Path,
        preforked: PreforkedTemplate | None = None,
    ) -> None:
        self._loop, self.key = loop, key
        self.ready: job_messages.TemplateReady | None = None
        self.error = ""
        self.idle_sweeps = 0
        self._silent_s = 0.0
        self._waiting: list[Callable[[], None]] = []
        self._forks: deque[tuple[list[int], Callable[[job_messages.Forked], None], job_messages.Fork]] = deque()
        self.keepers = KeeperPool(loop, self.fork, for_actors=not key.bare)
        self.process: subprocess.Popen[bytes] | PreforkedTemplate | None = preforked
        if preforked:
            self._sock, self._stderr = preforked.hand_over(socket_folder)
            loop.watch(self._sock.fileno(), self._on_message)
            return
        self._sock, child_end = job_messages.pair()
        self._stderr = memory_file("xparl-template-stderr")
        command, folder = subprocesses.own_command(_MODULE)
        if key.python != sys.executable:
            command[0], folder = key.python, Path("/")  # Another interpreter must find its own installation of xparl.
        if key.packages:
            command[0] = os.path.join(os.fsdecode(key.packages), "bin/python")
            if project.is_installed(str(folder)):  # The packages beside xparl would come before the job's.
                folder = Path("/")
        loop.watch(self._sock.fileno(), self._on_message)
        with child_end:
            try:
                self.process = subprocess.Popen(
                    [*command, str(child_end.fileno()), str(socket_folder), *preload],
                    cwd=folder,
                    env=environment(key),
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=self._stderr,
                    pass_fds=[child_end.fileno()],
                    start_new_session=True,
                )
            except (OSError, ValueError) as error:
                self.close(printable(str(error)))

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._forks)

    def when_ready(self, then: Callable[[], None]) -> None:
        self.idle_sweeps = 0
        if self.ready or self.error:
            then()
        else:
            self._waiting.append(then)

    def fork(self, message: job_messages.Fork, fds: list[int], then: Callable[[job_messages.Forked], None]) -> None:
        """Queue a fork. Requests go one at a time, so that a burst never fills the socket and blocks the worker."""
        self._forks.append((fds, then, message))
        if len(self._forks) == 1:
            self._send_next()

    def _send_next(self) -> None:
        """Send the first request. One that cannot be sent fails and is dropped, or it would block those behind it."""
        failed = []
        while self._forks:
            try:
                job_messages.send(self._sock, self._forks[0][2], self._forks[0][0])
            except OSError as error:
                why = self.error or error.strerror
                failed.append((self._forks.popleft()[1], f"its template process could not be reached: {why}"))
            else:
                break
        for then, why in failed:
            then(job_messages.Forked(0, why))

    def tick(self, elapsed_s: float, limit_s: float) -> None:
        """Close a template that has not answered for `limit_s`, so that the next job gets a new one."""
        self._silent_s = self._silent_s + elapsed_s if self._forks or not self.ready else 0.0
        if self._silent_s >= limit_s:
            self.close(f"it gave no answer in {format_duration(limit_s)}")

    def _on_message(self) -> None:
        self._silent_s = 0.0
        message = job_messages.receive(self._sock)
        if isinstance(message, job_messages.TemplateReady):
            self.ready = message
            self._call_waiters()
        elif isinstance(message, job_messages.Forked):
            then = self._forks.popleft()[1]
            self._send_next()
            then(message)
        else:
            lines = os.pread(self._stderr, 2000, max(os.fstat(self._stderr).st_size - 2000, 0)).strip().splitlines()
            self.close(lines[-1].decode(errors="replace") if lines else "it ended with no error output")

    def _call_waiters(self) -> None:
        waiting, self._waiting = self._waiting, []
        for then in waiting:
            then()

    def close(self, why: str = "it was retired") -> None:
        if self.error:
            return
        self.error = why
        self.keepers.close()
        self._loop.unwatch(self._sock.fileno())
        if self.process:
            self.process.kill()
            self.process.wait()
        self._sock.close()
        os.close(self._stderr)
        self._call_waiters()
        while self._forks:
            self._forks.popleft()[1](job_messages.Forked(0, f"its template process ended: {why}"))


def thread_count(spec: JobSpec) -> int:
    """Return the job's thread count. A count in `env` sets all the variables, as torch lets MKL's overrule OpenMP's."""
    wanted, env = spec.resources, dict(spec.env)
    if given := [int(env[name]) for name in _THREAD_VARIABLES if env.get(name, b"").isdigit()]:
        return given[0]
    return 0 if wanted.wants_gpu and not wanted.cpu else max(wanted.cpu // UNIT, 1)


def thread_variables(threads: int) -> job_messages.Variables:
    return [(name, b"%d" % threads) for name in _THREAD_VARIABLES if threads]


def environment(key: TemplateKey) -> dict[bytes, bytes]:
    inherited = ranks.without_rank_variables(job_messages.heritable(os.environb))
    chosen = dict([*thread_variables(key.threads), *key.env])
    if key.packages:
        chosen |= packages.activated(key.packages, (inherited | chosen).get(b"PATH"))
    return inherited | chosen | JOB_VARIABLES | {b"CUDA_VISIBLE_DEVICES": b""}


def default_template_key() -> TemplateKey:
    return TemplateKey(_canonical(os.environ.get("XPARL_PYTHON") or sys.executable), 1)


class Templates:
    def __init__(self, loop: EventLoop, preload: Sequence[str], socket_folder: Path) -> None:
        self._loop, self._preload, self._socket_folder = loop, preload, socket_folder
        self._templates: dict[TemplateKey, Template] = {}
        self._unfit: set[str] = set()
        """The clients' interpreters that exist on this machine but have no xparl."""
        self.default = default_template_key()

    def adopt(self, preforked: PreforkedTemplate) -> None:
        self._templates[self.default] = Template(self._loop, self.default, (), self._socket_folder, preforked)

    def pids(self) -> set[int]:
        return {each.process.pid for each in self._templates.values() if each.process and not each.error}

    def get(self, key: TemplateKey) -> Template:
        """Return the template for `key`, starting it if need be. Past the limit, the longest unused are closed."""
        template = self._templates.pop(key, None)
        if template is None or template.error:
            # Another environment need not have the modules that this worker preloads.
            preload = [] if key.bare else [*PRELOADED_FOR_ACTORS]
            if key.python == self.default.python and not key.bare and not key.packages:
                preload += self._preload
            template = Template(self._loop, key, preload, self._socket_folder)
        spare = [old for old in self._templates.values() if not old.busy and old.key != self.default]
        for old in spare[: max(len(self._templates) + 1 - _MOST_TEMPLATES, 0)]:
            self._templates.pop(old.key).close()
        self._templates[key] = template
        return template

    def find(self, spec: JobSpec, then: Callable[[Template | str], None]) -> None:
        """Call back with a ready template that can run the job, or with the reason that there is none."""
        if spec.command:
            bare = self.get(_FOR_COMMANDS)
            bare.when_ready(lambda: then(_why_unfit(bare, spec) or bare))
            return
        threads = thread_count(spec)
        usual = environment(TemplateKey("", threads))
        env = tuple((name, value) for name, value in spec.env if usual.get(name) != value)
        # The client's interpreter is tried first. Unless the job insists on that one, the worker's is the fallback.
        pythons = [_canonical(os.fsdecode(spec.python))] if spec.python else []
        if not spec.python_required:
            present = [python for python in pythons if os.access(python, os.X_OK) and python not in self._unfit]
            pythons = list(dict.fromkeys([*present, self.default.python]))

        def try_next_python() -> None:
            try:
                template = self.get(TemplateKey(pythons.pop(0) if pythons else self.default.python, threads, env))
            except OSError as error:  # Raising would skip the callbacks of the jobs that wait behind this one.
                then(printable(f"no template process could be made on {host.hostname()}: {error}"))
            else:
                template.when_ready(lambda: check(template))

        def check(template: Template) -> None:
            why_unfit = _why_unfit(template, spec)
            if why_unfit and pythons:
                if not template.ready and not env:
                    self._unfit.add(template.key.python)
                try_next_python()
            else:
                then(why_unfit or template)

        try_next_python()

    def find_with_packages(self, spec: JobSpec, key: TemplateKey, then: Callable[[Template | str], None]) -> None:
        """Like `find`, for an actor whose environment is built. Such an actor needs a template in that environment."""
        template = self.get(key)
        template.when_ready(lambda: then(_why_unfit(template, spec) or template))

    def tick(self, elapsed_s: float, limit_s: float) -> None:
        for template in list(self._templates.values()):
            template.tick(elapsed_s, limit_s)

    def sweep(self) -> None:
        """Retire the templates that nobody has asked for during several sweeps."""
        self._unfit.clear()
        for template in list(self._templates.values()):
            template.idle_sweeps += 1
            if template.idle_sweeps > _IDLE_SWEEPS and not template.busy and template.key != self.default:
                self._templates.pop(template.key).close()

    def close(self) -> None:
        while self._templates:
            self._templates.popitem()[1].close()


def _canonical(python: str) -> str:
    """Treat `python` and `python3` in one folder as the same, but not a virtual environment and its base Python."""
    if python == sys.executable:
        return python
    path = shutil.which(os.path.expanduser(python)) or python
    same_folder = os.path.dirname(path) == os.path.dirname(sys.executable)
    return sys.executable if same_folder and os.path.realpath(path) == os.path.realpath(sys.executable) else path


def _why_unfit(template: Template, spec: JobSpec) -> str:
    where, ready = printable(f"{template.key.python} on {host.hostname()}"), template.ready
    if template.key.packages:
        where += ", with the job's packages,"
    if template.error or ready is None:
        return f"{where} cannot run jobs: {template.error}"
    if ready.protocol != PROTOCOL:
        return f"version mismatch: {where} has xparl {ready.version}, and its worker has {VERSION}"
    if spec.python_version and not spec.command and ready.python_version != spec.python_version:
        return (
            f"version mismatch: the client runs Python {spec.python_version}, and {where} is Python "
            f"{ready.python_version}. Pickled code cannot cross minor versions; name another with the `python` option"
        )
    return ""
