"""`xparl fetch` and `discard`: the files that jobs have left on their workers."""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import click

from remote.access import transfer
from remote.access.master_client import MasterClient
from remote.batch import results
from remote.batch.job_locator import JobLocator
from remote.cli.connecting import master_at
from remote.cli.flags import address_option, jobs_argument
from remote.cli.output import Errors, plain, warn
from remote.exceptions import ClusterError
from remote.protocol import messages as m
from remote.protocol.error_codes import Refusal
from remote.protocol.records import WorkerSpec
from remote.resources import format_size
from remote.system.host import Address
from remote.transport.session import Session

_DIRECTORY = click.Path(file_okay=False, path_type=Path)


class _Folder(NamedTuple):
    """A job's folder on one worker. `place` is where its files go, relative to `--to`."""

    job: str
    worker: Session
    place: Path
    is_live: bool


_Action = Callable[[_Folder], bool]
"""Fetches or discards one folder, and returns whether it had any files."""


def _chosen_jobs(function: Callable[..., None]) -> Callable[..., None]:
    every = click.option("--all", "every", is_flag=True, help="All your ended jobs with files that nobody has fetched.")
    return jobs_argument(every(address_option(function)), required=False)


@click.command()
@_chosen_jobs
@click.option("--to", type=_DIRECTORY, default=".", metavar="DIR", help="Where to put the files.  [default: .]")
def fetch(jobs: tuple[str, ...], every: bool, to: Path, address: Address | None) -> None:
    """Bring the files that jobs left on their workers to DIR/<id>/.

    The name of a class stands for all your actors of it. A command leaves files there only if it was submitted with
    --files; otherwise they are where it wrote them.
    """

    def fetch_folder(folder: _Folder) -> bool:
        listing = transfer.list_files(folder.worker, folder.job, beside=True)
        copies = results.copy_files(folder.worker, folder.job, listing, to / folder.place)
        try:
            transfer.acknowledge(folder.worker, folder.job, copies.receipts)
        except ClusterError as error:  # The worker's disk may be full, which must not stop a fetch.
            warn(f"the worker still counts the files of job {folder.job} as unfetched: {error}")
        copies.check()
        if listing.files:
            click.echo(f"{to / folder.place}: {len(listing.files)} file(s), {format_size(copies.size)}")
        return bool(listing.files)

    _for_each(jobs, every, address, fetch_folder)


@click.command()
@_chosen_jobs
def discard(jobs: tuple[str, ...], every: bool, address: Address | None) -> None:
    """Remove ended jobs' files from their workers, whether or not anybody has fetched them.

    The name of a class stands for all your actors of it. `xparl doctor` lists the files that nobody has fetched.
    """

    def discard_folder(folder: _Folder) -> bool:
        if folder.is_live:
            raise ClusterError(f"job {folder.job} has not ended; cancel it first")
        found = folder.worker.ask(m.Discard(folder.job), m.Folders).folders
        for was in found:
            click.echo(f"Discarded the files of job {was.job}: {was.files} unfetched, {format_size(was.size)}.")
        return bool(found)

    _for_each(jobs, every, address, discard_folder)


def _for_each(texts: Sequence[str], every: bool, address: Address | None, action: _Action) -> None:
    if bool(texts) == every:
        raise click.UsageError("Give the ids of jobs or --name, or else --all.")
    errors = Errors()
    with master_at(address) as master, contextlib.closing(JobLocator(master)) as locator:
        visitor = _FolderVisitor(master, locator, errors, action)
        if every:
            visitor.all_unfetched()
        for text in texts:
            with errors.noted():
                visitor.by_text(text)
        for error in locator.unreachable.values():
            with errors.noted():
                raise ClusterError(f"some files may have been missed: {error}")
    errors.exit()


class _FolderVisitor:
    """Finds the folders of the chosen jobs, and applies the action to each one once."""

    def __init__(self, master: MasterClient, locator: JobLocator, errors: Errors, action: _Action) -> None:
        self._master, self._locator, self._errors, self._action = master, locator, errors, action
        self._seen: set[str] = set()

    def all_unfetched(self) -> None:
        found: dict[str, list[WorkerSpec]] = {}
        for worker, job in self._locator.own_unfetched():
            found.setdefault(job, []).append(worker)
        if not found:
            click.echo("None of your ended jobs has unfetched files on the present workers.")
        known = {view.id for view in self._master.views(list(found))}
        for job, workers in found.items():
            with self._errors.noted():
                self._job(job, workers, self._master.explain(job) if job in known else None)

    def by_text(self, text: str) -> None:
        try:
            jobs = self._master.find([text], classes=True)
        except Refusal as refusal:
            # A worker may still have the folder of a job that the master has forgotten.
            found = self._locator.of_job(text) if refusal.code == "not_found" else []
            if not found:
                raise
            if not self._job(found[0][1], [worker for worker, _ in found], None):
                _say_empty(found[0][1])
            return
        views = [view for view in self._master.views(jobs) if view.id not in self._seen]
        self._seen.update(jobs)
        if len(jobs) > 1 and views and views[0].kind != "command":
            self._actors(text, [view.id for view in views if view.attempts])
            return
        for view in views:
            with self._errors.noted():
                if not self._known_job(self._master.explain(view.id)):
                    _say_empty(view.id)

    def _actors(self, name: str, jobs: list[str]) -> None:
        """Most actors of a class have no files, and many ran on workers that have left, so neither is an error."""
        any_files, away = False, set()
        for known in map(self._master.explain, jobs):
            with self._errors.noted():
                if known.holder:
                    any_files |= self._known_job(known)
                else:
                    away.add(str(known.job.hostname))
        if away:
            warn(f"some actors of {name} ran on {', '.join(sorted(away))}, where no worker runs now.")
        if not any_files:
            click.echo(plain(f"No actor of {name} has files on the present workers."))

    def _known_job(self, known: m.Explanation) -> bool:
        job = known.job
        self._master.check_access(job)
        others = [worker for worker, _ in self._locator.of_job(job.id)] if job.attempts > 1 else []
        if others and not known.holder:
            self._job(job.id, others, known)
        holder = self._master.worker_of(known)
        return self._job(job.id, [holder, *(other for other in others if other.storage != holder.storage)], known)

    def _job(self, job: str, workers: list[WorkerSpec], known: m.Explanation | None) -> bool:
        """The last attempt's files go to `<id>/`, and others' to subfolders, so that attempts are never mixed."""
        only = workers[0] if len(workers) == 1 else None
        last = known.holder if known else only
        any_files = False
        for worker in workers:
            is_last = last is not None and worker.storage == last.storage
            place = Path(job, "" if is_last else f"_on_{quote(worker.hostname, safe='')}_{worker.storage[:4]}")
            is_live = known is not None and known.job.is_live
            any_files |= self._action(_Folder(job, self._locator.session(worker), place, is_live))
        return any_files


def _say_empty(job: str) -> None:
    click.echo(
        f"Job {job} has no files on its worker: it left none there, or they were discarded, "
        "or they were fetched and --keep has run out."
    )
