"""Starts workers on many hosts at once, through the system's ssh. Each host runs `remote_end`."""

import asyncio
import contextlib
import hashlib
import os
import re
import shlex
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from typing import IO, Literal, NamedTuple

import msgspec
from msgspec.structs import replace

from remote._version import VERSION
from remote.exceptions import ClusterError
from remote.launch.daemons.config import StartOutcome, Ticket
from remote.launch.ssh.hosts_file import Login
from remote.launch.ssh.remote_end import KEEP, MARK, Greeting
from remote.launch.worker_access import WorkerAccess, is_loopback_name
from remote.protocol.records import WorkerSpec
from remote.resources import MIB, format_duration
from remote.system.host import PYTHON_VERSION, Address
from remote.transport.backoff import Backoff

_HOSTS_AT_ONCE = 32
_RETRIES = 14
"""How often a dropped connection is tried again."""
_LONGEST_DELAY_S = 4.0
_UNDO_TIMEOUT_S = 5.0
_STDERR_TAIL_BYTES = 4096
_OPTIONS = (
    "BatchMode=yes",
    "RequestTTY=no",  # A terminal would echo the token.
    "RemoteCommand=none",
    "ClearAllForwardings=yes",
    "LogLevel=ERROR",  # This hides banners, but shows errors even if the user's config says QUIET.
)
# The next two pass through the user's login shell, which may be csh or fish, so each is one line without ! or \.
_FIRST_PYTHON = (
    'code=$1; shift; for python; do case $python in "~/"*) python=$HOME/${python#??};; esac; '
    'if command -v "$python" >/dev/null; then exec "$python" -c "$code"; fi; done; exit 127'
)
_PROGRAM = (
    f'import sys; print(); print("{MARK.decode()}" + sys.executable, flush=True); '
    f'from remote._version import VERSION; print("{MARK.decode()}" + VERSION, flush=True); '
    "from remote.launch.ssh.remote_end import main; main()"
)
"""The first two marked lines name the interpreter and the version, even if the host has another release or none."""
_SSH_FAILED, _NOT_FOUND = 255, 127
_SSH_CAUSES = (
    ("HOST IDENTIFICATION HAS CHANGED", "host key: it has changed. If that is expected, mend your known_hosts"),
    ("Host key verification failed", "host key: it is not known. Log in once with ssh to check and accept it"),
    (r"Permission denied \(|Too many authentication", "refused login: {} It takes a key or an agent, not a password"),
    ("connect to host|resolve hostname|Connection (closed|reset|timed)|exchange|open failed", "unreachable: {}"),
)


class _DroppedError(ClusterError):
    """The server closed the connection without a reason, so another try may succeed."""


class HostResult(NamedTuple):
    login: Login
    state: Literal["joined", "already there", "failed"]
    text: str
    remarks: Sequence[str] = ()


def command(login: Login, pythons: Sequence[str]) -> list[str]:
    words = ["ssh", *(f"-o{option}" for option in _OPTIONS)]
    words += ["-l", login.user] if login.user else []
    words += ["-p", str(login.port)] if login.port else []
    return [*words, "--", login.host, shlex.join(["sh", "-c", _FIRST_PYTHON, "sh", _PROGRAM, *pythons])]


def token_name(login: Login) -> str:
    name = "ssh-" + re.sub(r"[^\w.@-]", "_", str(login))
    return name if len(name) <= 64 else f"{name[:55]}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def diagnose(code: int, stderr: str, python: str, pythons: Sequence[str]) -> str:
    """Explain why ssh ended early. `python` is the host's interpreter, or empty if none was started."""
    lines = [line.strip() for line in stderr.splitlines() if line.strip()] or [f"exit code {code}"]
    if code == _SSH_FAILED:
        for sign, cause in _SSH_CAUSES:
            for line in lines:
                if re.search(sign, line):
                    return cause.format(line.removeprefix("ssh: "))
        return f"ssh failed: {' '.join(lines[-2:])}"
    if not python and code == _NOT_FOUND:
        return f"xparl missing: there is no {' or '.join(pythons)}. Name the interpreter with --python"
    if python and re.search(r"No module named 'remote(\._version)?'", lines[-1]):
        return f"xparl missing: {python} does not have it. Install xparl {VERSION}, or name another with --python"
    if python and "No module named 'remote.launch" in lines[-1]:  # Two builds can have one version number.
        return f"wrong version: {python} has another build of xparl {VERSION}. Install the same one"
    return f"{python or 'the login shell'} failed: {lines[-1]}"


def was_dropped(code: int, stderr: str) -> bool:
    """Return whether a server closed the connection without a reason, as sshd does with over ten logins at once.

    That limit is `MaxStartups`. A jump host's other errors also close the connection, but name their cause first.
    """
    named = re.search("Permission denied|Too many auth|Host key|connect to host|resolve hostname|open failed", stderr)
    return code == _SSH_FAILED and not named and bool(re.search("Connection (closed|reset)|MaxStartups", stderr))


@dataclass
class _SshProcess:
    process: asyncio.subprocess.Process
    stderr: IO[bytes]
    pythons: Sequence[str]
    python: str = ""
    """The host's interpreter, once it has reported its path."""

    def send(self, line: bytes) -> None:
        assert self.process.stdin
        self.process.stdin.write(line)

    async def receive(self) -> str:
        assert self.process.stdout
        async for line in self.process.stdout:
            if line.startswith(MARK):
                return line.removeprefix(MARK).decode(errors="replace").strip()
        code = await self.process.wait()
        self.stderr.seek(max(self.stderr.tell() - _STDERR_TAIL_BYTES, 0))
        stderr = self.stderr.read().decode(errors="replace")
        error_class = _DroppedError if not self.python and was_dropped(code, stderr) else ClusterError
        raise error_class(diagnose(code, stderr, self.python, self.pythons))

    async def close(self) -> None:
        assert self.process.stdin
        self.process.stdin.close()
        try:
            if self.python:  # The remote end may have a worker to end.
                await asyncio.wait([asyncio.ensure_future(self.process.wait())], timeout=_UNDO_TIMEOUT_S)
        finally:
            if self.process.returncode is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(self.process.pid, signal.SIGKILL)  # The group includes the ProxyCommand.
                await self.process.wait()


@contextlib.asynccontextmanager
async def _running_ssh(login: Login, pythons: Sequence[str]) -> AsyncIterator[_SshProcess]:
    """Run ssh with no terminal and no dialog, so that a jump host's ssh, which gets no BatchMode, cannot prompt."""
    env = {name: value for name, value in os.environ.items() if name != "XPARL_TOKEN"}
    with tempfile.TemporaryFile(buffering=0) as stderr:  # A ControlPersist process could hold a pipe open.
        process = await asyncio.create_subprocess_exec(
            *command(login, pythons),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=stderr,
            env=env | {"SSH_ASKPASS_REQUIRE": "never"},
            start_new_session=True,
            limit=MIB,
        )
        ssh = _SshProcess(process, stderr, pythons)
        try:
            yield ssh
        finally:
            await ssh.close()


@dataclass
class SshLauncher:
    """`ticket` lacks only each host's token and origin. `workers` are those that the cluster has now."""

    worker_access: WorkerAccess
    workers: list[WorkerSpec]
    ticket: Ticket
    python: str | None
    timeout_s: float
    report: Callable[[HostResult], object]

    def __post_init__(self) -> None:
        self._pythons = [self.python] if self.python else [sys.executable, "python3"]
        self._by_origin = {worker.origin: worker.id for worker in self.workers}
        self._by_machine = {worker.machine: worker.id for worker in self.workers}
        self._machine_locks: dict[str, asyncio.Lock] = {}
        self._slots = asyncio.Semaphore(_HOSTS_AT_ONCE)

    async def run(self, logins: list[Login]) -> None:
        """Report each host as soon as its result is known. A signal undoes the other hosts, and ends the run."""
        if not shutil.which("ssh"):
            raise ClusterError("there is no ssh on this machine's PATH. Install OpenSSH's client")
        everything = asyncio.gather(*map(self._launch_on, logins), return_exceptions=True)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:
                asyncio.get_running_loop().add_signal_handler(number, everything.cancel)
        with contextlib.suppress(asyncio.CancelledError):
            for error in filter(None, await everything):
                raise error

    async def _launch_on(self, login: Login) -> None:
        if worker := self._by_origin.get(f"ssh:{login}"):
            self.report(_present(login, worker))
            return
        async with self._slots:
            deadline, backoff = time.monotonic() + self.timeout_s, Backoff(_LONGEST_DELAY_S)
            for _ in range(_RETRIES):
                pause_s = backoff.next_delay_s()
                if await self._attempt(login, deadline, retry_until=deadline - pause_s):
                    return
                await asyncio.sleep(pause_s)
            await self._attempt(login, deadline, retry_until=0.0)

    async def _attempt(self, login: Login, deadline: float, retry_until: float) -> bool:
        """Report the host's result and return True, or return False if the host should be tried again."""
        async with _running_ssh(login, self._pythons) as ssh:
            try:
                result = await asyncio.wait_for(self._join(login, ssh), deadline - time.monotonic())
            except asyncio.TimeoutError:
                cause = "too slow: no worker" if ssh.python else "unreachable: no answer"
                result = HostResult(login, "failed", f"{cause} in {format_duration(self.timeout_s)}; see --timeout")
            except (ClusterError, ValueError) as error:
                if isinstance(error, _DroppedError) and time.monotonic() < retry_until:
                    return False
                result = HostResult(login, "failed", str(error))
            self.report(result)
            return True

    async def _join(self, login: Login, ssh: _SshProcess) -> HostResult:
        ssh.python = await ssh.receive() or "python"
        version = await ssh.receive()
        if version != VERSION:
            raise ClusterError(
                f"wrong version: {ssh.python} has xparl {version}, and this is {VERSION}. Install the same release"
            )
        greeting = msgspec.json.decode(await ssh.receive(), type=Greeting)
        async with self._machine_locks.setdefault(
            greeting.machine, asyncio.Lock()
        ):  # One machine may have several names.
            if worker := self._by_machine.get(greeting.machine):
                return _present(login, worker)
            outcome = await self._start_worker(login, ssh)
            self._by_machine[greeting.machine] = outcome.worker
        if greeting.python != PYTHON_VERSION:
            outcome.remarks.append(
                f"It has Python {greeting.python}, and this is {PYTHON_VERSION}. Actors need their client's version."
            )
        return HostResult(login, "joined", f"worker {outcome.worker} offers {outcome.offer}", outcome.remarks)

    async def _start_worker(self, login: Login, ssh: _SshProcess) -> StartOutcome:
        options = replace(self.ticket.options, origin=f"ssh:{login}")
        ticket = replace(self.ticket, token=self.worker_access.new_token(token_name(login)), options=options)
        try:
            ssh.send(msgspec.json.encode(ticket) + b"\n")
            outcome = msgspec.json.decode(await ssh.receive(), type=StartOutcome)
            if outcome.error:
                raise ClusterError(self._unreachable(outcome.error) if outcome.master_unreachable else outcome.error)
        except BaseException:
            self.worker_access.revoke_token(token_name(login))
            raise
        ssh.send(KEEP)
        return outcome

    def _unreachable(self, error: str) -> str:
        address = self.ticket.address
        if is_loopback_name(Address.parse(address)):
            return f"cannot reach the master: it listens only on {address}. Start it without --host"
        return f"cannot reach the master: {error}. --address names another address for it"


def _present(login: Login, worker: str) -> HostResult:
    return HostResult(login, "already there", f"worker {worker} runs there")
