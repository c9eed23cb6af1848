"""Starting and stopping this user's daemons on this machine."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterable
from pathlib import Path

import msgspec

from remote.exceptions import ClusterError
from remote.home import daemon_records, subprocesses
from remote.launch.daemons.config import DaemonConfig, MonitorConfig, StartError, StartOutcome

_STOP_S = 20.0


class Starting:
    """A daemon on its way up. Use it as a context manager: unless it gets `ready`, it is not left running."""

    def __init__(self, config: DaemonConfig, process: subprocess.Popen[bytes]) -> None:
        self._config, self._process, self._ready = config, process, False

    def __enter__(self) -> Starting:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError), self._process.stdin:
            self._process.stdin.write(msgspec.msgpack.encode(self._config))
        return self

    def ready(self) -> tuple[subprocess.Popen[bytes], StartOutcome]:
        process = self._process
        assert process.stdout
        line = process.stdout.readline()
        if not line:
            last_words = process.stderr and process.stderr.read()
            said = (last_words or b"").decode(errors="replace").strip().rpartition("\n")[2]
            code = process.wait()
            how = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
            raise ClusterError(f"the {self._config.role} {how} while starting" + (f": {said}" if said else ""))
        outcome = msgspec.json.decode(line, type=StartOutcome)
        if outcome.error:
            raise StartError(outcome.error, outcome.master_unreachable)
        self._ready = True
        return process, outcome

    def __exit__(self, *_: object) -> None:
        if not self._ready:
            end(self._process)
        for pipe in (self._process.stdout, self._process.stderr):
            if pipe:
                pipe.close()


def launch(config: DaemonConfig) -> Starting:
    command, folder = subprocesses.own_command("remote.launch.daemon")
    env = {name: value for name, value in subprocesses.own_environment().items() if name != "XPARL_TOKEN"}
    process = subprocess.Popen(
        [*command, config.role],
        cwd=folder,
        env=env,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=None if config.foreground else subprocess.PIPE,
        start_new_session=True,
        pass_fds=[config.listener] if isinstance(config, MonitorConfig) else [],
    )
    return Starting(config, process)


def start(config: DaemonConfig) -> tuple[subprocess.Popen[bytes], StartOutcome]:
    """Returns once the daemon is ready. If it fails, or we are interrupted, it is not left running."""
    if sys.platform != "linux":
        raise ClusterError(f"a {config.role} needs Linux. From this machine you can use a cluster that runs elsewhere")
    with launch(config) as starting:
        return starting.ready()


def role_of(process: subprocess.Popen[bytes]) -> str:
    assert isinstance(process.args, list)
    return str(process.args[-1])


def end(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    try:
        process.wait(_STOP_S)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def _is_exiting(pid: int) -> bool:
    """A process shows as ended once its first thread has, but holds its ports until the last one does."""
    try:
        status = Path(f"/proc/{pid}/status").read_bytes()
    except OSError:
        return False
    return b"\nState:\tZ" in status and b"\nThreads:\t1\n" not in status


def stop(daemons: Iterable[daemon_records.Daemon]) -> None:
    """Ask them to end and wait; kill those that do not. Masters go first, so that jobs are told why they end."""
    listed = list(daemons)
    for role in ("master", "monitor", "launcher", "worker"):
        batch = [daemon for daemon in listed if daemon.role == role]
        for signals in ((signal.SIGTERM, signal.SIGCONT), (signal.SIGKILL,)):
            for daemon in batch:
                for number in signals:
                    if daemon.is_running():
                        with contextlib.suppress(ProcessLookupError):
                            os.kill(daemon.pid, number)
            deadline = time.monotonic() + _STOP_S
            while (
                any(daemon.is_running() or _is_exiting(daemon.pid) for daemon in batch) and time.monotonic() < deadline
            ):
                time.sleep(0.01)
        for daemon in batch:
            daemon.erase()
