"""Where things lie under `XPARL_HOME`.

    tokens/HOST_PORT          a token for each cluster that this user started or logged in to
    login                     the address of the last `xparl login`
    hosts/HOSTNAME/daemons/   a record for each master and worker that this user runs on that machine
    hosts/HOSTNAME/PORT/      the default state folder of a cluster on that machine
    hosts/HOSTNAME/packages/  the environments that embedded clusters have built for jobs' packages
    hosts/HOSTNAME/starts/    the flags that `xparl start` remembers for each port
    hosts/HOSTNAME/slurm/     what the workers of each `xparl launch slurm` read at their start

Only the first two and the last mean anything on another machine, so the home may be on NFS.
"""

from __future__ import annotations

import os
from pathlib import Path
from urllib.parse import quote

from remote.system import host
from remote.system.atomic import PartialFile


def root() -> Path:
    return Path(os.environ.get("XPARL_HOME") or "~/.xparl").expanduser().absolute()


def host_folder() -> Path:
    return root() / "hosts" / quote(host.hostname(), safe="")


def state_folder(port: int, state_dir: Path | None) -> Path:
    """Return this machine's state folder for the cluster with that port."""
    hosts = state_dir.expanduser().absolute() if state_dir else host_folder().parent
    return hosts / host_folder().name / str(port)


def private_folder(path: Path) -> Path:
    """Make the folder and its missing parents, readable by their owner alone."""
    if not path.is_dir():
        private_folder(path.parent)
        path.mkdir(mode=0o700, exist_ok=True)
    return path


def write_private(path: Path, data: bytes) -> None:
    """Replace the file atomically with one that only its owner can read."""
    with PartialFile(private_folder(path.parent)) as partial:
        partial.file.write(data)
        partial.commit(path, synced=True)
