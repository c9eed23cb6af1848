"""Podman or Docker: finding one that works, and removing the containers that no keeper has."""

from __future__ import annotations

import fcntl
import logging
import os
import shutil
import subprocess
from collections.abc import Callable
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
    """Each container has a record in `folder`, locked by its worker, so that any later worker can tell an orphan."""

    def __init__(self, loop: EventLoop, folder: Path) -> None:
        self._loop, self._folder = loop, folder
        self.name = ""
        self.abilities = engine_abilities.Abilities()
        self.pids: set[int] = set()

    def find(self, then: Callable[[list[str]], None]) -> None:
        """Call back with a remark on each engine that is installed or asked for, but does not work."""
        wanted = os.environ.get("XPARL_ENGINE", "")
        names = [name for name in container.ENGINES if (name == wanted if wanted else shutil.which(name))]
        known = wanted in ("", "none", *container.ENGINES)
        remarks = [] if known else [f"XPARL_ENGINE must be podman, docker or none, not {printable(wanted)!r}."]

        def attempt() -> None:
            if names:
                self._call([names[0], *engine_abilities.INFO], _PROBE_S, judge)
            else:
                then([f"Jobs with --image will not run here: {remark}" for remark in remarks])

        def judge(ok: bool, output: str) -> None:
            name = names.pop(0)
            try:
                if not ok:
                    raise ValueError(output)
                self.name, self.abilities = name, engine_abilities.read(output)
            except ValueError as error:
                remarks.append(f"`{name} info` failed ({error}).")
                attempt()
            else:
                then(engine_abilities.remarks(name, self.abilities))

        attempt()

    def record(self, name: str) -> BinaryIO:
        """Keep the file open until the containers are gone."""
        fd = os.open(draft := self._folder / f".{name}", os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX)
            draft.rename(self.record_path(name))
        except OSError:
            os.close(fd)
            raise
        return open(fd, "wb")

    def record_path(self, name: str) -> Path:
        return self._folder / f"{name}.{self.name}"

    def remove(self, record: Path, then: Callable[[], None], insist: bool = True) -> None:
        """With `insist`, call back only once the containers are gone: they may still be using their grant."""
        steps = container.removals(record)

        def advance(ok: bool, output: str) -> None:
            if not ok:
                log.warning("could not remove the container %s: %s", record.stem, output)
                self._loop.later(_RETRY_S * insist, lambda: self.remove(record, then) if insist else then())
            elif steps:
                self._call(steps.pop(0), container.ENGINE_TIMEOUT_S, advance)
            else:
                record.unlink(missing_ok=True)
                then()

        advance(True, "")

    def remove_orphans(self, then: Callable[[], None] = lambda: None) -> None:
        """Those whose worker and keeper were both killed."""
        records = [path for name in container.ENGINES for path in self._folder.glob(f"xparl-*.{name}")]

        def advance(held: int | None = None) -> None:
            if held is not None:
                os.close(held)
            while records:
                if (fd := _take_over(record := records.pop())) is not None:
                    self.remove(record, lambda: advance(fd), insist=False)
                    return
            then()

        advance()

    def _call(self, argv: list[str], timeout_s: float, then: Callable[[bool, str], None]) -> None:
        """Call back with whether it succeeded, and its stdout or else the last line of its stderr."""
        stdout, stderr = outputs = memory_file("xparl-engine"), memory_file("xparl-engine")

        def done(ok: bool, why: str = "") -> None:
            text = os.pread(stdout if ok else stderr, 64 * 1024, 0).decode(errors="replace").strip()
            for fd in outputs:
                os.close(fd)
            then(ok, text if ok else why or text.rpartition("\n")[2][:300])

        def poll() -> None:
            if process.poll() is None:
                self._loop.later(_POLL_S, poll)
                return
            self.pids.remove(process.pid)
            late = deadline.action is None
            deadline.cancel()
            done(process.returncode == 0, f"no answer in {timeout_s:g} s" if late and process.returncode else "")

        def give_up() -> None:
            deadline.cancel()
            process.kill()

        env = job_messages.heritable(os.environb)
        try:
            process = subprocess.Popen(
                argv, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr, env=env, start_new_session=True
            )
        except OSError as error:
            done(False, str(error.strerror))
            return
        self.pids.add(process.pid)
        deadline = self._loop.later(timeout_s, give_up)
        poll()


def _take_over(record: Path) -> int | None:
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
