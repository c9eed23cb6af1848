"""Removes a worker's temporary folder, after moving out the files that nobody has fetched."""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
from pathlib import Path

from remote.files import job_outputs
from remote.home import locations
from remote.protocol.messages import FileEntry
from remote.resources import format_size


def unfetched_folder() -> Path:
    """Return the folder for rescued files. Each job's go in a subfolder that is named by its id."""
    return locations.root() / "unfetched"


def remove_keeping_unfetched(temporary: Path, jobs_pattern: str, to: Path) -> str:
    """Return what the user must be told, if anything. `jobs_pattern` matches the job folders in `temporary`."""
    moved: list[FileEntry] = []
    targets = []
    try:
        for folder in sorted(temporary.glob(jobs_pattern)):
            if files := job_outputs.unfetched(folder):
                targets.append(locations.private_folder(to) / folder.name)
                _move(folder, files, targets[-1])
                moved += files
    except OSError as error:
        some = f", and some are in {to}" if any(target.exists() for target in targets) else ""
        return f"files that jobs wrote could not be moved ({error}). They are still in {temporary}{some}"
    with contextlib.suppress(OSError):
        job_outputs.remove_tree(temporary)
    if not moved:
        return ""
    size, where = format_size(job_outputs.size_of(moved)), targets[0] if len(targets) == 1 else to
    return f"{len(moved)} file(s) that jobs wrote and nobody fetched ({size}) are kept in {where}"


def _move(folder: Path, files: list[FileEntry], target: Path) -> None:
    """Link or copy the files. The originals stay, so that this can be repeated after an interruption."""
    for entry, relative in job_outputs.places(files, job_outputs.cwd_of(folder)):
        path = target / relative
        (path if stat.S_ISDIR(entry.mode) else path.parent).mkdir(parents=True, exist_ok=True)
        if stat.S_ISDIR(entry.mode):
            continue
        path.unlink(missing_ok=True)
        if stat.S_ISLNK(entry.mode):
            path.symlink_to(os.fsdecode(entry.link))
            continue
        source = job_outputs.real_path(folder, entry.name)
        try:
            os.link(source, path)
        except OSError:  # The target is on another file system.
            try:
                shutil.copy2(source, path)
            except BaseException:
                path.unlink(missing_ok=True)
                raise
