"""`xparl logs`, `cancel`, `explain` and `stack`, which work on actors and batch jobs alike."""

import contextlib
import shlex
import sys
import time
from collections.abc import Sequence

import click

from remote.access.master_client import MasterClient
from remote.batch import following, results
from remote.batch.log_follower import LogFollower
from remote.cli.connecting import MASTER_TIMEOUT_S, master_at
from remote.cli.flags import TEXT, address_option, jobs_argument, json_option
from remote.cli.output import Errors, plain, print_json
from remote.exceptions import ClusterError
from remote.protocol import messages as m
from remote.protocol.error_codes import Refusal
from remote.protocol.status import JobView
from remote.resources import format_duration
from remote.system.host import Address

_CANCEL_TIMEOUT_S = 30.0

_job_argument = click.argument("job", metavar="ID", type=TEXT)


def _find(master: MasterClient, texts: Sequence[str], errors: Errors) -> list[str]:
    """Find all jobs in one request. If that is refused, ask for each, so that one bad id does not stop the others."""
    with contextlib.suppress(Refusal):
        return master.find(texts)
    found = []
    for text in texts:
        with errors.noted():
            found += master.find([text])
    return list(dict.fromkeys(found))


@click.command()
@_job_argument
@click.option("-f", "--follow", is_flag=True, help="Keep printing until the job ends.")
@address_option
def logs(job: str, follow: bool, address: Address | None) -> None:
    """Print all that a job wrote to stdout and stderr."""
    with master_at(address, MASTER_TIMEOUT_S if follow else 0) as master:
        known = master.explain(job)
        if follow:
            LogFollower(master, known.job.id, _print_output).to_the_end()
        else:
            with master.worker_session(known) as worker:
                results.read_output(worker, known.job.id, 0, _print_output)


def _print_output(_: int, data: bytes) -> None:
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


@click.command()
@jobs_argument
@address_option
def cancel(jobs: tuple[str, ...], address: Address | None) -> None:
    """End jobs at once, waiting or running. Returns when their resources are free."""
    errors, live = Errors(), []
    with master_at(address) as master:
        for job in master.views(_find(master, jobs, errors)):
            with errors.noted():
                master.check_access(job)
                if job.is_live:
                    live.append(job.id)
                elif job.name not in jobs or not job.item:  # Ended jobs of a sweep that was named go unmentioned.
                    click.echo(f"Job {job.id} had already ended: it {plain(job.reason)}.")
        following.cancel(master, live)
        for job in following.endings(master, live, _CANCEL_TIMEOUT_S):
            with errors.noted():
                if job.is_live:
                    raise ClusterError(f"job {job.id} is cancelled, but its worker has not yet confirmed its end")
                click.echo(f"Cancelled {job.id}.")
    errors.exit()


@click.command()
@_job_argument
@address_option
@json_option
def explain(job: str, address: Address | None, as_json: bool) -> None:
    """Say why a job waits, where it runs, or how it ended."""
    with master_at(address) as master:
        known = master.explain(job)
    if as_json:
        print_json(known.job)
        return
    click.echo(plain(_summary(known.job) + (f" It {known.place}." if known.place else "")))
    if known.job.kind == "command":
        for fact, value in _facts(known):
            if value is not None:
                click.echo(plain(f"  {fact + ':':<11} {value}"))
    if known.stderr:
        click.echo("\n  ".join(["Its last stderr lines:", *map(plain, known.stderr.splitlines())]))


def _facts(known: m.Explanation) -> list[tuple[str, object]]:
    job = known.job
    started_at = None if job.state == "queued" else job.started_at
    return [
        ("Command", shlex.join(word.decode(errors="backslashreplace") for word in known.command) or None),
        ("Item", job.item),
        ("Submitted", _format_time(job.submitted_at)),
        ("Started", started_at and _format_time(started_at)),
        ("Duration", started_at and format_duration(job.duration_s(time.time()))),
        ("Time limit", job.time_limit and format_duration(job.time_limit)),
        ("Exit code", job.exit_code),
        ("Signal", job.signal),
        ("Rerun as", job.rerun_as),
    ]


def _format_time(unix_s: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(unix_s))


def _summary(job: JobView) -> str:
    summary = f"{job.name} ({job.id}), {job.kind} of {job.user}: {job.state}"
    if job.hostname:
        summary += f" on {job.hostname}" + (f", pid {job.pid}" if job.pid else "")
    if job.gpus:
        summary += f", GPU {','.join(map(str, job.gpus))}"
    if job.resources and job.hostname:  # A waiting job's reason names them.
        summary += ", with " + " and ".join(f"{amount} of {name!r}" for name, amount in job.resources.items())
    if job.attempts > 1:
        summary += f", attempt {job.attempts}"
    return f"{summary}. It {job.reason}." if job.reason else f"{summary}."


@click.command()
@_job_argument
@address_option
def stack(job: str, address: Address | None) -> None:
    """Print the Python stack of each of a running actor's threads."""
    with master_at(address) as master:
        known = master.explain(job)
        with master.worker_session(known) as worker:
            activity = worker.ask(m.Inspect(known.job.id, stack=True), m.Activity)
    if not activity.stack:
        raise ClusterError(f"job {known.job.id} gave no stack: it is starting, or is stopped")
    doing = f"has been in {activity.method} for {activity.method_s:.1f} s" if activity.method else "is between calls"
    click.echo(plain(f"{known.job.name} ({known.job.id}) {doing}."))
    click.echo(activity.stack, nl=False)
