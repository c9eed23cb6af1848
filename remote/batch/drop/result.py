"""A result folder, which is assembled in a hidden draft and then moved to its place in one step."""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

import msgspec

from remote.batch.drop.layout import RESULT_SUFFIX
from remote.batch.drop.ledger import LedgerRecord
from remote.protocol.status import JobView
from remote.system.atomic import sync

NO_EXIT_CODE = 125
"""The `exitstatus` of an input that did not succeed, and has neither a code nor a signal to show for it."""

_RECORD, _OUTDATED, _OUTPUT = "job.json", "outdated", "stdout.txt"
_WATCHERS_FILES = (_OUTPUT, "host", "start", "duration", "exitstatus", _RECORD, _OUTDATED)


class ResultRecord(LedgerRecord, frozen=True):
    """`job.json`. These field names are public."""

    input: str
    sha256: str | None
    trouble: str | None
    """What the watcher has to add, completing "The file ..."."""
    job: JobView | None


class ResultDraft:
    """A draft lies in the user's folder, to be on the same file system and to inherit the same group and ACL."""

    def __init__(self, user_folder: Path) -> None:
        self._user_folder = user_folder
        self._scratch = user_folder / ".xparl-partial"
        self.files, self.output = self._scratch / "result", self._scratch / _OUTPUT

    @contextlib.contextmanager
    def begun(self) -> Iterator[ResultDraft]:
        """Start an empty draft, and discard what is left of it afterwards."""
        self.discard()
        try:
            self._scratch.mkdir(mode=0o700)
            self.files.mkdir()
            self.output.touch()
            yield self
        finally:
            self.discard()

    def finish(self, path: Path, record: ResultRecord) -> None:
        """Add the watcher's files to the job's own, which have been put in `files`."""
        self._unwrap(self.files / (path.stem + RESULT_SUFFIX))
        for name in _WATCHERS_FILES:
            self._move_aside(self.files / name)
        job = record.job
        with self.output.open("a", encoding="utf-8") as output:
            if job and job.state != "succeeded" and not job.exit_code:
                print(f"\n[xparl: the job {job.reason}]", file=output)
            if record.trouble:
                print(f"[xparl: the file {record.trouble}. To run it again, remove this folder]", file=output)
        self.output.rename(self.files / _OUTPUT)
        started_at = job and job.started_at
        facts = {
            "host": (job and job.hostname) or "",
            "start": datetime.fromtimestamp(started_at).astimezone().isoformat("T", "seconds") if started_at else "",
            "duration": f"{job.duration_s(0) if job and started_at else 0:.3f}",
            "exitstatus": exit_status(record),
            _RECORD: msgspec.json.format(msgspec.json.encode(record)).decode(),
        }
        for name, value in facts.items():
            (self.files / name).write_text(f"{value}\n", encoding="utf-8")
        self._copy_permissions()

    def _unwrap(self, own: Path) -> None:
        """Programs such as mumax3 write to `x.out/` themselves, which should not become `x.out/x.out/`."""
        if own.is_dir() and not set(os.listdir(own)) & set(os.listdir(self.files)):
            for name in os.listdir(own):
                (own / name).rename(self.files / name)
            own.rmdir()

    @staticmethod
    def _move_aside(path: Path) -> None:
        free = path
        while free.exists() or free.name in _WATCHERS_FILES:
            free = free.with_name(f"job-{free.name}")
        if path.exists():
            path.rename(free)

    def _copy_permissions(self) -> None:
        """Whoever may write in the user's folder must be able to remove the result, and so to run the file again."""
        model = self._user_folder.stat()
        mode = stat.S_IMODE(model.st_mode) & ~stat.S_ISVTX | stat.S_IRWXU
        for folder, _, names in os.walk(self.files):
            for path in (*(Path(folder, name) for name in names), Path(folder)):
                runs = path.stat().st_mode & stat.S_IXUSR
                path.chmod(mode if path.is_dir() else mode & (0o777 if runs else 0o666))
                if os.geteuid() == 0:
                    os.chown(path, model.st_uid, model.st_gid, follow_symlinks=False)
                sync(path)

    def publish(self, result: Path) -> None:
        self.files.rename(result)
        sync(self._user_folder)

    def discard(self) -> None:
        shutil.rmtree(self._scratch, ignore_errors=True)


def exit_status(record: ResultRecord) -> int:
    """Return 0 only if the job succeeded and all its files were fetched."""
    job = record.job
    if job is None:
        return NO_EXIT_CODE
    if job.state == "succeeded" and not record.trouble:
        return 0
    return job.exit_code or (128 + job.signal if job.signal else NO_EXIT_CODE)


def record_before(result: Path, changed_ns: int) -> ResultRecord | None:
    """Return the result's record if it is a watcher's, older than that time, and not yet marked as outdated."""
    try:
        is_older = (result / _RECORD).lstat().st_mtime_ns <= changed_ns and not (result / _OUTDATED).exists()
    except OSError:
        return None
    return record_of(result) if is_older else None


def record_of(result: Path) -> ResultRecord | None:
    """Return None if there is no result, or if no watcher made it."""
    try:
        if stat.S_ISREG((result / _RECORD).lstat().st_mode):
            return msgspec.json.decode((result / _RECORD).read_bytes(), type=ResultRecord)
    except (OSError, msgspec.DecodeError):
        pass
    return None


def mark_outdated(result: Path) -> None:
    with (result / _OUTDATED).open("x", encoding="utf-8") as note:
        print("The input has changed since this result was made. To run it again, remove this folder.", file=note)
