"""What `xparl doctor` says about the files that jobs wrote and nobody has fetched."""

import contextlib
import os
import shlex
from collections.abc import Container, Iterator
from urllib.parse import unquote

from remote.files import job_outputs
from remote.home import locations, rescue
from remote.protocol.messages import JobFolder
from remote.resources import format_size
from remote.worker.disk.job_folders import JobFolders, storage_id

_JOBS_SHOWN = 20


Remark = tuple[str, str, str]
"""The subject, the text and the fix of a warning."""


def on_worker(hostname: str, folders: list[JobFolder], user: str, in_full: bool) -> Iterator[Remark]:
    """Yield a remark for each job on one worker, largest first."""
    folders = sorted(folders, key=lambda each: -each.size)
    shown = len(folders) if in_full else _JOBS_SHOWN
    for each in folders[:shown]:
        yield (
            f"job {each.job}" + ("" if each.user == user else f" of {each.user}"),
            f"has {each.files} unfetched file(s), {format_size(each.size)}, on {hostname}",
            f"`xparl fetch {each.job}` brings them, and `xparl discard {each.job}` removes them",
        )
    if rest := folders[shown:]:
        yield (
            f"{len(rest)} more job(s)",
            f"have {format_size(sum(each.size for each in rest))} of unfetched files on {hostname}",
            "`xparl doctor --json` lists them; for all of yours, run `xparl fetch --all` or `xparl discard --all`",
        )


def in_the_home(served: Container[str]) -> Iterator[Remark]:
    """Yield remarks on files in XPARL_HOME. `served` has the storage ids of the workers that listed their own."""
    place, sizes = rescue.unfetched_folder(), []
    for parent, _, names in os.walk(place):
        for name in names:
            with contextlib.suppress(OSError):
                sizes.append(os.lstat(os.path.join(parent, name)).st_size)
    if sizes:
        yield (
            str(place),
            f"holds {len(sizes)} unfetched file(s), {format_size(sum(sizes))}, from embedded clusters and offers",
            f"move away what you need, then run `rm -r {shlex.quote(str(place))}`",
        )
    # With a shared home these include the folders of Slurm and SSH workers that have left.
    for jobs in sorted(locations.root().glob("hosts/*/*/jobs")):
        hostname = unquote(jobs.parent.parent.name)
        found = {} if storage_id(hostname, jobs.parent) in served else _sizes(JobFolders(jobs))
        if found:
            largest = sorted(found, key=lambda job: -found[job])[:_JOBS_SHOWN]
            ids = ", ".join(largest) + (" and more" if len(found) > len(largest) else "")
            yield (
                str(jobs),
                f"holds {format_size(sum(found.values()))} of unfetched files of {len(found)} job(s): {ids}",
                f"copy or remove them there, or use `xparl fetch` or `xparl discard` once a worker of the cluster with "
                f"port {jobs.parent.name} runs on {hostname}",
            )


def _sizes(folders: JobFolders) -> dict[str, int]:
    found = {}
    for folder in folders.root.glob("*"):
        with contextlib.suppress(OSError):
            files = None if folders.is_in_use(folder.name) else job_outputs.unfetched(folder)
            if files:
                found[folder.name] = job_outputs.size_of(files)
    return found
