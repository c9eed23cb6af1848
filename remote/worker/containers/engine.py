"""Runs Podman or Docker for the worker: finds an engine that works, and removes containers that no keeper has."""

from __future__ import annotations

import fcntl
import logging
import os
import shutil
import subprocess
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import BinaryIO

from remote.job_protocol import container
from remote.job_protocol import messages as job_messages
from remote.protocol.records import printable
from remote.system.linux import memory_file
from remote.transport.event_loop import EventLoop
from remote.worker.containers import engine_abilities

log = logging.getLogger(__name__)

_PROBE_S = 10.0
_POLL_S = 0.01
_RETRY_S = 2.0


class Engine:
    """Each container has a record file in `folder`. Its worker locks it, so an unlocked record marks an orphan."""

    def __init__(self, loop: EventLoop, folder: Path) -> None:
        self._loop, self._folder = loop, folder
        self.name = ""
        self.abilities = engine_abilities.Abilities()
        self.pids: set[int] = set()

    def find(self, then: Callable[[list[str]], None]) -> None:
        """Choose the first engine that works. Call `then` with remarks on what is installed or wanted but unusable."""
        wanted = os.environ.get("XPARL_ENGINE", "")
        names = [name for name in container.ENGINES if (name == wanted if wanted else shutil.which(name))]
        known = wanted in ("", "none", *container.ENGINES)
        remarks = [] if known else [f"XPARL_ENGINE must be podman, docker or none, not {printable(wanted)!r}."]

        def try_next() -> None:
            if names:
                self._call([names[0], *engine_abilities.INFO], _PROBE_S, check)
            else:
                then([f"Jobs with --image will not run here: {remark}" for remark in remarks])

        def check(ok: bool, output: str) -> None:
            name = names.pop(0)
            try:
                if not ok:
                    raise ValueError(output)
                self.name, self.abilities = name, engine_abilities.read(output)
            except ValueError as error:
                remarks.append(f"`{name} info` failed ({error}).")
                try_next()
            else:
                then(engine_abilities.remarks(name, self.abilities))

        try_next()

    def record(self, name: str) -> BinaryIO:
        """Create and lock a container's record. The caller must keep the file open until the containers are gone."""
        draft = self._folder / f".{name}"  # Other workers must not find the record before it is locked.
        fd = os.open(draft, os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX)
            draft.rename(self.record_path(name))
        except OSError:
            os.close(fd)
            raise
        return open(fd, "wb")

    def record_path(self, name: str) -> Path:
        return self._folder / f"{name}.{self.name}"

    def remove(self, record: Path, then: Callable[[], None], retry: bool = True) -> None:
        """Remove a record's containers. With `retry`, `then` waits until they are gone, as they may use their grant."""
        steps = container.removals(record)

        def advance(ok: bool, output: str) -> None:
            if not ok:
                log.warning("could not remove the container %s: %s", record.stem, output)
                self._loop.later(_RETRY_S * retry, lambda: self.remove(record, then) if retry else then())
            elif steps:
                self._call(steps.pop(0), container.ENGINE_TIMEOUT_S, advance)
            else:
                record.unlink(missing_ok=True)
                then()

        advance(True, "")

    def remove_orphans(self, then: Callable[[], None] = lambda: None) -> None:
        """Remove, one by one, the containers whose worker and keeper were both killed."""
        records = [path for name in container.ENGINES for path in self._folder.glob(f"xparl-*.{name}")]

        def advance(lock: int | None = None) -> None:
            if lock is not None:
                os.close(lock)
            while records:
                record = records.pop()
                fd = _try_lock(record)
                if fd is not None:
                    self.remove(record, partial(advance, fd), retry=False)
                    return
            then()

        advance()

    def _call(self, argv: list[str], timeout_s: float, then: Callable[[bool, str], None]) -> None:
        """Run a command. Call `then` with whether it succeeded, and its stdout or else the last line of its stderr."""
        stdout, stderr = outputs = memory_file("xparl-engine"), memory_file("xparl-engine")

        def done(ok: bool, why: str = "") -> None:
            text = os.pread(stdout if ok else stderr, 64 * 1024, 0).decode(errors="replace").strip()
            for fd in outputs:
                os.close(fd)
            then(ok, text if ok else why or text.rpartition("\n")[2][:300])

        def poll() -> None:
            if process.poll() is None:
                if time.monotonic() >= deadline:
                    process.kill()
                self._loop.later(_POLL_S, poll)
            else:
                self.pids.remove(process.pid)
                timed_out = process.returncode < 0 and time.monotonic() >= deadline
                done(process.returncode == 0, f"no answer in {timeout_s:g} s" if timed_out else "")

        env = job_messages.heritable(os.environb)
        try:
            process = subprocess.Popen(
                argv, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr, env=env, start_new_session=True
            )
        except OSError as error:
            done(False, str(error.strerror))
            return
        self.pids.add(process.pid)
        deadline = time.monotonic() + timeout_s
        poll()


def _try_lock(record: Path) -> int | None:
    try:
        fd = os.open(record, os.O_WRONLY)
    except OSError:
        return None
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(fd)
        return None
    return fd
