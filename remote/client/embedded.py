"""Start and stop a client's private cluster, which runs in a child process (`remote.launch.embedded`)."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import msgspec

from remote.access import find_master
from remote.client.output import notice
from remote.credentials.tokens import Token
from remote.exceptions import ClusterError
from remote.home import subprocesses
from remote.resources import Custom
from remote.system.host import LOOPBACK, Address

_CREDENTIALS = "XPARL_TOKEN", find_master.JOB_TOKEN, find_master.JOB_CALL_SECRET


class EmbeddedSize(msgspec.Struct):
    """What the cluster's worker offers. None stands for all of the machine's CPUs or GPUs, and no custom resource."""

    cpu: int | None = None
    gpu_num: int | None = None
    custom: Custom | None = None


class EmbeddedRequest(msgspec.Struct):
    parent_pid: int
    folder: bytes
    size: EmbeddedSize


class EmbeddedReady(msgspec.Struct):
    error: str = ""
    port: int = 0
    token: str = ""
    offer: str = ""
    remarks: list[str] = []


def remove_keeping_unfetched(folder: Path, lasting: Path) -> None:
    """Remove the cluster's folder, and move the files that nobody has fetched to `lasting`."""
    from remote.home import rescue

    if said := rescue.remove_keeping_unfetched(folder, "jobs/*", lasting):
        notice(f"{said}.")


class EmbeddedCluster:
    """Starts the cluster without waiting for it. The cluster ends when this process does, however that happens."""

    def __init__(self, size: EmbeddedSize) -> None:
        if sys.platform != "linux":
            raise ClusterError("workers, the embedded one too, need Linux. Give connect() the address of a cluster")
        self.size = size
        self._folder = tempfile.mkdtemp(prefix="xparl-embedded-")
        command, folder = subprocesses.own_command("remote.launch.embedded")
        request = msgspec.json.encode(EmbeddedRequest(os.getpid(), os.fsencode(self._folder), size))
        self._process = subprocess.Popen(
            [*command, request],
            cwd=folder,
            # Actors are forked from this process, and /proc would show them any credentials that it was started with.
            env={name: value for name, value in subprocesses.own_environment().items() if name not in _CREDENTIALS},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is for the client alone
        )
        from remote.home import rescue  # imported late, so that the cluster starts meanwhile

        self._lasting = rescue.unfetched_folder()

    def wait_until_ready(self) -> tuple[find_master.Access, EmbeddedReady]:
        assert self._process.stdout
        with self._process.stdout as pipe:
            line = pipe.readline()
        ready = EmbeddedReady("its process ended; see the error above")
        if line:
            ready = msgspec.json.decode(line, type=EmbeddedReady)
        if ready.error:
            raise ClusterError(f"the embedded cluster could not start: {ready.error}")
        token = Token.parse(ready.token, "the embedded cluster's token")
        return find_master.Access(Address(LOOPBACK, ready.port), token, token.secret), ready

    def close(self) -> None:
        self._process.terminate()
        try:
            self._process.wait(timeout=15)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        if self._process.stdout:
            self._process.stdout.close()
        # The cluster's process does this itself, unless it was killed.
        remove_keeping_unfetched(Path(self._folder), self._lasting)
