"""Starting and stopping this user's daemons on this machine."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterable

import msgspec

from remote import home
from remote.exceptions import ClusterError
from remote.launch.orders import MasterOrder, Order, Outcome

_STOP_S = 20.0


def start(order: Order) -> tuple[subprocess.Popen[bytes], Outcome]:
    """Returns once the daemon is ready. If it fails, or we are interrupted, it is not left running."""
    role = "master" if isinstance(order, MasterOrder) else "worker"
    if sys.platform != "linux":
        raise ClusterError(f"a {role} needs Linux. From this machine you can use a cluster that runs elsewhere")
    command, folder = home.own_command("remote.launch.daemon")
    env = {name: value for name, value in home.own_environment().items() if name != "XPARL_TOKEN"}
    process = subprocess.Popen(
        [*command, role],
        cwd=folder,
        env=env,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=None if order.foreground else subprocess.PIPE,
        start_new_session=True,
    )
    try:
        assert process.stdin and process.stdout
        with contextlib.suppress(BrokenPipeError), process.stdin:
            process.stdin.write(msgspec.msgpack.encode(order))
        line = process.stdout.readline()
        if not line:
            last_words = process.stderr and process.stderr.read()
            said = (last_words or b"").decode(errors="replace").strip().rpartition("\n")[2]
            code = process.wait()
            how = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
            raise ClusterError(f"the {role} {how} while starting" + (f": {said}" if said else ""))
        outcome = msgspec.json.decode(line, type=Outcome)
        if outcome.error:
            raise ClusterError(outcome.error)
    except BaseException:
        end(process)
        raise
    finally:
        for pipe in (process.stdout, process.stderr):
            if pipe:
                pipe.close()
    return process, outcome


def end(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    try:
        process.wait(_STOP_S)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def stop(daemons: Iterable[home.Daemon]) -> None:
    """Ask them to end and wait; kill those that do not. Masters go first, so that jobs are told why they end."""
    listed = list(daemons)
    for role in ("master", "monitor", "worker"):
        batch = [daemon for daemon in listed if daemon.role == role]
        for signals in ((signal.SIGTERM, signal.SIGCONT), (signal.SIGKILL,)):
            for daemon in batch:
                for number in signals:
                    if daemon.is_running():
                        with contextlib.suppress(ProcessLookupError):
                            os.kill(daemon.pid, number)
            deadline = time.monotonic() + _STOP_S
            while any(daemon.is_running() for daemon in batch) and time.monotonic() < deadline:
                time.sleep(0.01)
        for daemon in batch:
            daemon.erase()
