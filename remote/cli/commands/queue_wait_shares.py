"""`xparl queue`, `wait` and `shares`, which look at the queue without changing it."""

import time
from collections import Counter

import click

from remote.access.master_client import in_pieces
from remote.batch import following
from remote.cli.connecting import MASTER_TIMEOUT_S, master_at
from remote.cli.flags import TEXT, address_option, jobs_argument, json_option
from remote.cli.output import note, plain, print_json, print_table
from remote.protocol import messages as m
from remote.protocol.status import JobView
from remote.resources import format_duration
from remote.system.host import Address

_HEADERS = ("ID", "NAME", "ITEM", "USER", "STATE", "HOST", "CPUS", "GPUS", "TIME", "REASON")
_MAX_COLUMN_WIDTH = 40
_FAILED_JOBS_NAMED = 20


@click.command()
@click.option("-a", "--all", "ended", is_flag=True, help="List ended jobs too.")
@click.option("--name", "names", type=TEXT, multiple=True, metavar="NAME", help="Only the jobs of this name.")
@address_option
@json_option
def queue(ended: bool, names: tuple[str, ...], address: Address | None, as_json: bool) -> None:
    """List everyone's waiting and running jobs, in the order of submission."""
    with master_at(address) as master:
        views = master.views(master.ask(m.ListJobs(ended), m.JobIds).ids)
    jobs = [job for job in views if (ended or job.is_live) and (not names or job.name in names)]
    if as_json:
        print_json(jobs)
    elif jobs:
        click.echo(_columns(jobs))
    else:
        click.echo("There are no jobs." if ended else "No job is waiting or running.")


def _columns(jobs: list[JobView]) -> str:
    """Lay out one line for each job, which suits `grep`. Rich would take minutes for a full queue."""
    now = time.time()
    rows = [_HEADERS, *(_row(job, now) for job in jobs)]
    widths = [min(max(map(len, column)), _MAX_COLUMN_WIDTH) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _row(job: JobView, now: float) -> tuple[str, ...]:
    duration = format_duration(round(job.duration_s(now)))
    cells = job.id, job.name, job.item, job.user, job.state, job.hostname, job.n_cpu, job.n_gpu, duration, job.reason
    return tuple("-" if cell is None else plain(cell) for cell in cells)


@click.command()
@jobs_argument
@address_option
def wait(jobs: tuple[str, ...], address: Address | None) -> None:
    """Return when all these jobs have ended. The exit code is 0 only if all succeeded."""
    states: Counter[str] = Counter()
    failed = []
    with master_at(address, MASTER_TIMEOUT_S) as master:
        for job in following.endings(master, master.find(jobs)):
            states[job.state] += 1
            if job.state != "succeeded":
                failed.append(job.id)
                if len(failed) <= _FAILED_JOBS_NAMED:
                    note(f"Job {job.id} ({' '.join(filter(None, (job.name, job.item)))}) {job.reason}.")
        for piece in in_pieces(failed):
            master.ask(m.NoteReported(piece), m.Done)
    if failed:
        if states.total() > 1:
            note(f"Of {states.total()} jobs: {', '.join(f'{count} {state}' for state, count in states.items())}.")
        raise SystemExit(1)


@click.command()
@address_option
@json_option
def shares(address: Address | None, as_json: bool) -> None:
    """Show each user's recent use, least first, and who goes next."""
    with master_at(address) as master:
        users = master.ask(m.GetStatus(queued=0, ended=0, running=0, workers=False), m.Status).cluster.shares
    if as_json:
        print_json(users)
    elif users:
        rows = [
            (each.user, format_duration(each.usage), f"{each.share:.0%}", each.running, each.queued, "next" * each.next)
            for each in users
        ]
        title = "Recent use, as the time of one CPU"
        print_table(title, ("USER", "USE", "SHARE", "RUNNING", "QUEUED", "TURN"), rows)
    else:
        click.echo("Nobody has used the cluster lately.")
