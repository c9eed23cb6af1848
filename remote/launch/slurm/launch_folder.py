"""One Slurm launch's folder in XPARL_HOME, which the nodes share.

    launcher.json         the record of the launcher's process
    first, added          the tickets, with a token, of the first workers and of those that are added later
    first.sh, added.sh    what Slurm runs. Its operators can read scripts, so these only name the tickets
    JOB.log               an allocation's output

The folder is how `xparl stop` learns that allocations may exist, so it is removed only once they are cancelled.
"""

import os
import shlex
import shutil
from collections.abc import Iterator
from pathlib import Path

import msgspec

from remote.exceptions import ClusterError
from remote.home import daemon_records, locations, subprocesses
from remote.launch.daemons.config import StartOutcome, Ticket
from remote.launch.slurm import commands as slurm

_LOG_BYTES = 1 << 16


class LaunchFolder:
    def __init__(self, launch: str) -> None:
        self.folder = _launches_folder() / launch
        self.jobs = slurm.SlurmJobs(f"xparl-{launch}")

    def open(self, launcher: daemon_records.Daemon) -> None:
        locations.write_private(self.folder / "launcher.json", msgspec.json.encode(launcher))

    def write_script(self, name: str, ticket: Ticket) -> Path:
        """The script relies on no inherited variable, since `sbatch --export=NONE` would withhold them."""
        command, cwd = subprocesses.own_command("remote.launch.daemon")
        root, start, config = (shlex.quote(str(path)) for path in (locations.root(), cwd, self.folder / name))
        text = f"#!/bin/sh\nexport XPARL_HOME={root}\ncd {start} && exec {shlex.join(command)} worker < {config}\n"
        locations.write_private(self.folder / name, msgspec.msgpack.encode(ticket))
        script = self.folder / f"{name}.sh"
        locations.write_private(script, os.fsencode(text))
        return script

    def take_log(self, job: str) -> tuple[StartOutcome | None, str | None]:
        """Remove a job's log. Return the worker's outcome and the last line of text; None for what is missing."""
        path = self.folder / f"{job}.log"
        try:
            with path.open("rb") as file:
                start = file.read(_LOG_BYTES)
                file.seek(max(file.seek(0, os.SEEK_END) - _LOG_BYTES, 0))
                end = file.read()
            path.unlink()
        except OSError:
            return None, None
        answer = next((line for line in start.splitlines() if line.startswith(b'{"error":')), b"")
        text = [line for line in end.decode(errors="replace").splitlines() if line.strip() and line[0] != "{"]
        try:
            return msgspec.json.decode(answer, type=StartOutcome), "".join(text[-1:])
        except msgspec.DecodeError:
            return None, "".join(text[-1:])

    def close(self) -> None:
        try:
            self.jobs.cancel()
        except ClusterError as error:
            for name in ("first", "added"):  # Without its ticket, a pending allocation ends as soon as it starts.
                (self.folder / name).unlink(missing_ok=True)
            raise ClusterError(
                f"the Slurm jobs named {self.jobs.name} may be left: {error}. `xparl stop` tries again"
            ) from None
        self.remove()

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


def abandoned() -> Iterator[tuple[daemon_records.Daemon, LaunchFolder]]:
    """Yield the launches whose launcher was killed, or could not reach Slurm when it ended."""
    for path in sorted(_launches_folder().glob("*/launcher.json")):
        try:
            launcher = msgspec.json.decode(path.read_bytes(), type=daemon_records.Daemon)
        except (OSError, msgspec.DecodeError):
            continue
        if not launcher.is_running():
            yield launcher, LaunchFolder(path.parent.name)


def _launches_folder() -> Path:
    return locations.host_folder() / "slurm"
