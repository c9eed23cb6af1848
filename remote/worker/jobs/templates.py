"""Warm processes that jobs are forked from: one for each interpreter, thread count and environment in use."""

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
from remote.system import host
from remote.system.linux import memory_file
from remote.transport.event_loop import EventLoop
from remote.worker.jobs.preforked_template import PreforkedTemplate

_MODULE = "remote.job.template"
_THREAD_VARIABLES = (b"OMP_NUM_THREADS", b"MKL_NUM_THREADS", b"OPENBLAS_NUM_THREADS")
JOB_VARIABLES = {b"XPARL": b"True", b"CUDA_DEVICE_ORDER": b"PCI_BUS_ID"}
"""NVML numbers GPUs by their bus; CUDA agrees only if told to."""
ALWAYS_PRELOADED = "?numpy.random"
_MOST_TEMPLATES = 5
_IDLE_SWEEPS = 5


class TemplateKey(NamedTuple):
    python: str
    threads: int
    """0 leaves the libraries' thread counts alone."""
    env: tuple[tuple[bytes, bytes], ...] = ()
    bare: bool = False
    """For commands: the less it has imported, the quicker it forks."""


_FOR_COMMANDS = TemplateKey(sys.executable, 0, bare=True)


class Template:
    """`when_ready` and `fork` always call back, with an error text if the process has failed."""

    def __init__(
        self,
        loop: EventLoop,
        template_key: TemplateKey,
        preload: Sequence[str],
        socket_folder: Path,
        preforked: PreforkedTemplate | None = None,
    ) -> None:
        self._loop, self.template_key = loop, template_key
        self.ready: job_messages.TemplateReady | None = None
        self.error = ""
        self.idle_sweeps = 0
        self._silent_s = 0.0
        self._waiting: list[Callable[[], None]] = []
        self._spawns: deque[tuple[list[int], Callable[[job_messages.Forked], None], job_messages.Fork]] = deque()
        self.process: subprocess.Popen[bytes] | PreforkedTemplate | None = preforked
        if preforked:
            self._sock, self._stderr = preforked.hand_over(socket_folder)
            loop.watch(self._sock.fileno(), self._on_note)
            return
        self._sock, theirs = job_messages.pair()
        self._stderr = memory_file("xparl-template-stderr")
        command, folder = subprocesses.own_command(_MODULE)
        if template_key.python != sys.executable:
            command[0], folder = template_key.python, Path("/")  # it must find xparl by itself
        loop.watch(self._sock.fileno(), self._on_note)
        with theirs:
            try:
                self.process = subprocess.Popen(
                    [*command, str(theirs.fileno()), str(socket_folder), *preload],
                    cwd=folder,
                    env=environment(template_key),
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=self._stderr,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                )
            except (OSError, ValueError) as error:
                self.close(printable(str(error)))

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._spawns)

    def when_ready(self, then: Callable[[], None]) -> None:
        self.idle_sweeps = 0
        if self.ready or self.error:
            then()
        else:
            self._waiting.append(then)

    def fork(self, note: job_messages.Fork, fds: list[int], then: Callable[[job_messages.Forked], None]) -> None:
        """One at a time, so that a burst never fills the socket and blocks the worker."""
        self._spawns.append((fds, then, note))
        if len(self._spawns) == 1:
            self._send_next()

    def _send_next(self) -> None:
        """A request that cannot be sent fails alone. Left in the line, it would hold up all that come after it."""
        failed = []
        while self._spawns:
            try:
                job_messages.send(self._sock, self._spawns[0][2], self._spawns[0][0])
            except OSError as error:
                why = self.error or error.strerror
                failed.append((self._spawns.popleft()[1], f"its template process could not be reached: {why}"))
            else:
                break
        for then, why in failed:
            then(job_messages.Forked(0, why))

    def tick(self, elapsed_s: float, limit_s: float) -> None:
        """One that hangs is closed, so that the next job gets a new one."""
        self._silent_s = self._silent_s + elapsed_s if self._spawns or not self.ready else 0.0
        if self._silent_s >= limit_s:
            self.close(f"it gave no answer in {format_duration(limit_s)}")

    def _on_note(self) -> None:
        self._silent_s = 0.0
        note = job_messages.receive(self._sock)
        if isinstance(note, job_messages.TemplateReady):
            self.ready = note
            self._wake()
        elif isinstance(note, job_messages.Forked):
            then = self._spawns.popleft()[1]
            self._send_next()
            then(note)
        else:
            lines = os.pread(self._stderr, 2000, max(os.fstat(self._stderr).st_size - 2000, 0)).strip().splitlines()
            self.close(lines[-1].decode(errors="replace") if lines else "it ended without a word")

    def _wake(self) -> None:
        waiting, self._waiting = self._waiting, []
        for then in waiting:
            then()

    def close(self, why: str = "it was retired") -> None:
        if self.error:
            return
        self.error = why
        self._loop.unwatch(self._sock.fileno())
        if self.process:
            self.process.kill()
            self.process.wait()
        self._sock.close()
        os.close(self._stderr)
        self._wake()
        while self._spawns:
            self._spawns.popleft()[1](job_messages.Forked(0, f"its template process ended: {why}"))


def thread_count(spec: JobSpec) -> int:
    """One count in `env` stands for all, since torch would let MKL's overrule OpenMP's."""
    wanted, env = spec.resources, dict(spec.env)
    if given := [int(env[name]) for name in _THREAD_VARIABLES if env.get(name, b"").isdigit()]:
        return given[0]
    return 0 if wanted.wants_gpu and not wanted.cpu else max(wanted.cpu // UNIT, 1)


def thread_variables(threads: int) -> job_messages.Variables:
    return [(name, b"%d" % threads) for name in _THREAD_VARIABLES if threads]


def environment(template_key: TemplateKey) -> dict[bytes, bytes]:
    chosen = [*thread_variables(template_key.threads), *template_key.env]
    return (
        ranks.of_no_rank(job_messages.heritable(os.environb))
        | dict(chosen)
        | JOB_VARIABLES
        | {b"CUDA_VISIBLE_DEVICES": b""}
    )


def default_template_key() -> TemplateKey:
    return TemplateKey(_canonical(os.environ.get("XPARL_PYTHON") or sys.executable), 1)


class Templates:
    def __init__(self, loop: EventLoop, preload: Sequence[str], socket_folder: Path) -> None:
        self._loop, self._preload, self._socket_folder = loop, preload, socket_folder
        self._templates: dict[TemplateKey, Template] = {}
        self._unfit: set[str] = set()
        """Clients' interpreters that exist here but have no xparl."""
        self.default = default_template_key()

    def adopt(self, preforked: PreforkedTemplate) -> None:
        self._templates[self.default] = Template(self._loop, self.default, (), self._socket_folder, preforked)

    def pids(self) -> set[int]:
        return {each.process.pid for each in self._templates.values() if each.process and not each.error}

    def get(self, template_key: TemplateKey) -> Template:
        template = self._templates.pop(template_key, None)
        if template is None or template.error:
            # Another environment need not have the modules that this worker preloads.
            preload = [] if template_key.bare else [ALWAYS_PRELOADED]
            if template_key.python == self.default.python and not template_key.bare:
                preload += self._preload
            template = Template(self._loop, template_key, preload, self._socket_folder)
        spare = [old for old in self._templates.values() if not old.busy and old.template_key != self.default]
        for old in spare[: max(len(self._templates) + 1 - _MOST_TEMPLATES, 0)]:
            self._templates.pop(old.template_key).close()
        self._templates[template_key] = template
        return template

    def find(self, spec: JobSpec, then: Callable[[Template | str], None]) -> None:
        """Call back with a ready template that can run the job, or with the reason that there is none."""
        if spec.command:
            bare = self.get(_FOR_COMMANDS)
            bare.when_ready(lambda: then(_objection(bare, spec) or bare))
            return
        threads = thread_count(spec)
        usual = environment(TemplateKey("", threads))
        env = tuple((name, value) for name, value in spec.env if usual.get(name) != value)
        pythons = [_canonical(os.fsdecode(spec.python))] if spec.python else []
        if not spec.python_required:
            present = [python for python in pythons if os.access(python, os.X_OK) and python not in self._unfit]
            pythons = list(dict.fromkeys([*present, self.default.python]))

        def attempt() -> None:
            try:
                template = self.get(TemplateKey(pythons.pop(0) if pythons else self.default.python, threads, env))
            except OSError as error:  # other jobs may be waiting to be called back after this one
                then(printable(f"no template process could be made on {host.hostname()}: {error}"))
            else:
                template.when_ready(lambda: judge(template))

        def judge(template: Template) -> None:
            objection = _objection(template, spec)
            if objection and pythons:
                if not template.ready and not env:
                    self._unfit.add(template.template_key.python)
                attempt()
            else:
                then(objection or template)

        attempt()

    def tick(self, elapsed_s: float, limit_s: float) -> None:
        for template in list(self._templates.values()):
            template.tick(elapsed_s, limit_s)

    def sweep(self) -> None:
        """Retire the templates that nobody has asked for during several sweeps."""
        self._unfit.clear()
        for template in list(self._templates.values()):
            template.idle_sweeps += 1
            if template.idle_sweeps > _IDLE_SWEEPS and not template.busy and template.template_key != self.default:
                self._templates.pop(template.template_key).close()

    def close(self) -> None:
        while self._templates:
            self._templates.popitem()[1].close()


def _canonical(python: str) -> str:
    """`python` and `python3` in one folder are the same; a virtual environment and the file it links to are not."""
    if python == sys.executable:
        return python
    path = shutil.which(os.path.expanduser(python)) or python
    same_folder = os.path.dirname(path) == os.path.dirname(sys.executable)
    return sys.executable if same_folder and os.path.realpath(path) == os.path.realpath(sys.executable) else path


def _objection(template: Template, spec: JobSpec) -> str:
    where, ready = printable(f"{template.template_key.python} on {host.hostname()}"), template.ready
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
