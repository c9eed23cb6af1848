"""Starting and stopping this user's daemons on this machine."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from remote.exceptions import ClusterError
from remote.home import daemon_records, subprocesses
from remote.launch.daemons.config import DaemonConfig, MonitorConfig, StartError, StartOutcome

_STOP_S = 20.0
Started = list[subprocess.Popen[bytes]]


class StartingDaemon:
    """A daemon that is being started. The `with` block ends the daemon, unless `ready` has returned in it."""

    def __init__(self, config: DaemonConfig) -> None:
        self._config, self._ready = config, False
        command, folder = subprocesses.own_command("remote.launch.daemon")
        self._process = subprocess.Popen(
            [*command, config.role],  # The role is there for `ps` and for `_wait_for_first_end`.
            cwd=folder,
            env={name: value for name, value in subprocesses.own_environment().items() if name != "XPARL_TOKEN"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=None if config.foreground else subprocess.PIPE,
            start_new_session=True,
            pass_fds=[config.listener] if isinstance(config, MonitorConfig) else [],
        )

    def __enter__(self) -> StartingDaemon:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError), self._process.stdin:
            self._process.stdin.write(msgspec.msgpack.encode(self._config))
        return self

    def ready(self) -> tuple[subprocess.Popen[bytes], StartOutcome]:
        process = self._process
        assert process.stdout
        line = process.stdout.readline()
        if not line:
            stderr = process.stderr and process.stderr.read()
            last_line = (stderr or b"").decode(errors="replace").strip().rpartition("\n")[2]
            code = process.wait()
            how = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
            raise ClusterError(
                f"the {self._config.role} {how} while starting" + (f": {last_line}" if last_line else "")
            )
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


def start(config: DaemonConfig) -> tuple[subprocess.Popen[bytes], StartOutcome]:
    """Start a daemon and return once it is ready. After an error or an interruption, it is not left running."""
    if sys.platform != "linux":
        raise ClusterError(f"a {config.role} needs Linux. From this machine you can use a cluster that runs elsewhere")
    with StartingDaemon(config) as starting:
        return starting.ready()


@contextlib.contextmanager
def supervised(foreground: bool) -> Iterator[Started]:
    """Give a list for the daemons that the block starts, and end them if the block raises.

    In the foreground, then wait until a signal comes or a daemon ends, and end the others.
    """
    started: Started = []
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if foreground and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    try:
        yield started
        if not foreground:
            started = []
            return
        with contextlib.suppress(KeyboardInterrupt):
            ended = _wait_for_first_end(started)
            if ended.si_status:
                # The others keep running, as after a crash in the background, so that a new `xparl start` can resume.
                started = []
                raise ClusterError(f"process {ended.si_pid} has failed; see its log above")
    finally:
        for process in started:
            end(process)


def _wait_for_first_end(started: Started) -> os.waitid_result:
    """A monitor's end does not count, since the master starts another."""
    while True:
        ended = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)
        assert ended
        process = next(process for process in started if process.pid == ended.si_pid)
        assert isinstance(process.args, list)
        if process.args[-1] != "monitor":
            return ended
        process.wait()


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
    """Ask the daemons to end, and kill those that do not. Masters go first, so that jobs are told why they end."""
    listed = list(daemons)
    for role in ("master", "monitor", "launcher", "worker"):
        batch = [daemon for daemon in listed if daemon.role == role]
        # A stopped process acts on SIGTERM only after SIGCONT.
        for signals in ((signal.SIGTERM, signal.SIGCONT), (signal.SIGKILL,)):
            for daemon in batch:
                for number in signals:
                    if daemon.is_running():
                        with contextlib.suppress(ProcessLookupError):
                            os.kill(daemon.pid, number)
            deadline = time.monotonic() + _STOP_S
            while time.monotonic() < deadline and any(one.is_running() or _is_exiting(one.pid) for one in batch):
                time.sleep(0.01)
        for daemon in batch:
            daemon.erase()
