"""The commands about single jobs: `logs`, `fetch`, `cancel`, `explain` and `stack`."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import click

from remote.batch import results
from remote.cli.common import TEXT, address_option, desk_at, json_option, plain, print_json
from remote.exceptions import ClusterError
from remote.resources import format_size
from remote.wire import messages as m
from remote.wire.host import Address
from remote.wire.session import Session
from remote.wire.status import JobView

_POLL_S = 0.1
_CANCEL_S = 30.0
_LIVE = ("queued", "running")

job_argument = click.argument("job", metavar="ID", type=TEXT)
jobs_argument = click.argument("jobs", metavar="ID...", type=TEXT, nargs=-1, required=True)


def _for_each(jobs: Iterable[str], action: Callable[[str], None]) -> None:
    """One bad id does not keep the others from their turn."""
    failed = False
    for job in jobs:
        try:
            action(job)
        except (ClusterError, OSError) as error:
            click.echo(plain(f"Error: {error}"), err=True)
            failed = True
    if failed:
        raise SystemExit(1)


@click.command()
@job_argument
@click.option("-f", "--follow", is_flag=True, help="Go on until the job ends.")
@address_option
def logs(job: str, follow: bool, address: Address | None) -> None:
    """Print all that a job wrote to stdout and stderr. ID may be the start of an id, or your actor's name."""
    offsets: dict[str, int] = {}
    with desk_at(address) as desk:
        known = desk.explain(job)
        while True:
            if known.holder or not (follow and known.job.state == "queued"):
                with desk.holder(known) as worker:
                    assert known.holder
                    storage = known.holder.storage
                    offsets[storage] = _print_log(worker, known.job.id, offsets.get(storage, 0), follow)
            if not (follow and known.job.state in _LIVE):
                return
            time.sleep(_POLL_S)
            known = desk.explain(known.job.id)


def _print_log(worker: Session, job: str, offset: int, follow: bool) -> int:
    while True:
        log = worker.ask(m.ReadLog(job, offset), m.Log)
        sys.stdout.buffer.writelines(data for _, data in log.pieces)
        sys.stdout.buffer.flush()
        offset = log.next_offset
        if log.final or not (log.pieces or follow):
            return offset
        if not log.pieces:
            time.sleep(_POLL_S)


@click.command()
@jobs_argument
@click.option("--to", type=click.Path(file_okay=False, path_type=Path), default=".", metavar="DIR", help="[default: .]")
@address_option
def fetch(jobs: tuple[str, ...], to: Path, address: Address | None) -> None:
    """Bring the files that jobs wrote in their private folders to DIR/<id>/."""

    def fetch_one(job: str) -> None:
        known = desk.explain(job)
        job, folder = known.job.id, to / known.job.id
        with desk.holder(known) as worker:
            sizes = results.fetch_files(worker, job, folder)
        if sizes:
            click.echo(f"{folder}: {len(sizes)} file(s), {format_size(sum(sizes))}")
        else:
            click.echo(f"Job {job} has no files: it wrote none in its private folder, or --keep has run out.")

    with desk_at(address) as desk:
        _for_each(jobs, fetch_one)


@click.command()
@jobs_argument
@address_option
def cancel(jobs: tuple[str, ...], address: Address | None) -> None:
    """End jobs at once, waiting or running. Returns when their resources are free."""

    def cancel_one(job: str) -> None:
        view = desk.explain(job).job
        desk.ask(m.Cancel(view.id), m.Done)
        if view.state not in _LIVE:
            click.echo(f"Job {view.id} had already ended: it {plain(view.reason)}.")
            return
        deadline = time.monotonic() + _CANCEL_S
        while desk.explain(view.id).job.state in _LIVE:
            if time.monotonic() > deadline:
                raise ClusterError(f"job {view.id} is cancelled, but its worker has not yet confirmed its end")
            time.sleep(0.02)
        click.echo(f"Cancelled {view.id}.")

    with desk_at(address) as desk:
        _for_each(jobs, cancel_one)


@click.command()
@job_argument
@address_option
@json_option
def explain(job: str, address: Address | None, as_json: bool) -> None:
    """Say why a job waits, where it runs, or how it ended."""
    with desk_at(address) as desk:
        known = desk.explain(job)
    if as_json:
        print_json(known.job)
        return
    click.echo(plain(_story(known.job)))
    if known.stderr:
        click.echo("\n  ".join(["Its last stderr lines:", *map(plain, known.stderr.splitlines())]))


def _story(job: JobView) -> str:
    story = f"{job.name} ({job.id}), {job.kind} of {job.user}: {job.state}"
    if job.hostname:
        story += f" on {job.hostname}" + (f", pid {job.pid}" if job.pid else "")
    if job.gpus:
        story += f", GPU {','.join(map(str, job.gpus))}"
    if job.attempts > 1:
        story += f", attempt {job.attempts}"
    return f"{story}. It {job.reason}." if job.reason else f"{story}."


@click.command()
@job_argument
@address_option
def stack(job: str, address: Address | None) -> None:
    """Print the Python stack of each of a running actor's threads."""
    with desk_at(address) as desk:
        known = desk.explain(job)
        with desk.holder(known) as worker:
            activity = worker.ask(m.Inspect(known.job.id, stack=True), m.Activity)
    if not activity.stack:
        raise ClusterError(f"job {known.job.id} gave no stack: it is starting, or is stopped")
    doing = f"has been in {activity.method} for {activity.method_s:.1f} s" if activity.method else "is between calls"
    click.echo(plain(f"{known.job.name} ({known.job.id}) {doing}."))
    click.echo(activity.stack, nl=False)
