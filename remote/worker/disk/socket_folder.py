"""The private folder, with a short path, that holds the ipc sockets of one worker's jobs."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import tempfile
from pathlib import Path

from remote.system import host

_PREFIX = "xparl-ipc-"
_LONGEST_PARENT = 46
"""The parent folder's path must be shorter than this, since a socket's whole path can have only 107 bytes."""


class SocketFolder:
    """The folder is locked while its worker lives, so that a later worker can remove those that a crash left.

    On NFS, only the kernel that holds a folder's lock sees it. The name therefore includes the boot id, and the folders
    of other kernels are left alone.
    """

    def __init__(self) -> None:
        parent = tempfile.gettempdir() if len(os.fsencode(tempfile.gettempdir())) < _LONGEST_PARENT else "/tmp"
        prefix = f"{_PREFIX}{host.boot_id()[:8]}-"
        for old in Path(parent).glob(f"{prefix}*"):
            _remove_if_abandoned(old)
        unlocked = Path(tempfile.mkdtemp(prefix=f".{prefix}", dir=parent))  # The dot hides it until it is locked.
        self._fd = os.open(unlocked, os.O_RDONLY)
        fcntl.flock(self._fd, fcntl.LOCK_SH)
        self.path = unlocked.rename(unlocked.with_name(unlocked.name[1:]))

    def close(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        os.close(self._fd)


def _remove_if_abandoned(folder: Path) -> None:
    with contextlib.suppress(OSError):
        fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            if os.fstat(fd).st_uid == os.geteuid():
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)
        finally:
            os.close(fd)
