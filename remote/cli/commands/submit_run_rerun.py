"""`xparl submit`, `run` and `rerun`, which create batch jobs."""

import contextlib
import os
import signal
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

import click

from remote.access.master_client import MasterClient, in_pieces
from remote.batch import following, items, submission
from remote.batch.command_spec import CommandItem, CommandSpec
from remote.batch.log_follower import LogFollower
from remote.batch.spool import Spooler
from remote.batch.submission import Submitted
from remote.cli.connecting import MASTER_TIMEOUT_S, master_at
from remote.cli.flags import Parsed, address_option, jobs_argument
from remote.cli.job_flags import COMMAND_LAST, JobCommand, job_flags
from remote.cli.output import note, warn
from remote.credentials import tokens
from remote.exceptions import ClusterError
from remote.protocol import messages as m
from remote.protocol.status import JobView
from remote.system.host import Address

_INTERRUPTED_TIMEOUT_S = 5.0
_LINES = click.File(encoding="utf-8-sig", errors="surrogateescape")

Plan = list[tuple[items.ItemGroup, list[m.Task]]]


def _submit_command(function: Callable[..., None]) -> click.Command:
    for flag in (
        address_option,
        click.option("--args_from", type=_LINES, metavar="FILE", help="A job for each line, appended to the command."),
        click.option("--array", type=Parsed("RANGE", items.array), help="A job for each of 0-99, 1,3,5-7 or 0-99:10."),
        click.option("--each", metavar="FILE...", multiple=True, help="A job for each file."),
        job_flags,
    ):
        function = flag(function)
    return click.command(cls=JobCommand, context_settings=COMMAND_LAST)(function)


def _plan(
    command_spec: CommandSpec, each: tuple[str, ...], array: list[CommandItem] | None, args_from: TextIO | None
) -> Plan:
    """Build every job before any is submitted, so that one bad item does not leave a sweep half submitted."""
    if sum(map(bool, (each, array, args_from))) > 1:
        raise click.UsageError("Give only one of --each, --array and --args_from.")
    if each:
        groups = items.each_file(each, command_spec.files, warn)
    elif args_from:
        groups = [items.ItemGroup(items.argument_lines(args_from, args_from.name, warn))]
    else:
        groups = [items.ItemGroup(array or [None])]
    if each and not command_spec.has_placeholder and not any("XPARL_ITEM" in word for word in command_spec.argv):
        warn("the command has no {}, so a job learns of its file only from the variable XPARL_ITEM.")
    return [(group, [command_spec.task(item) for item in group.items]) for group in groups]


def _submit_plan(
    master: MasterClient, command_spec: CommandSpec, plan: Plan, followed: bool = False
) -> Iterator[Submitted]:
    after = master.find(command_spec.after)
    for group, tasks in plan:
        template = command_spec.template(group.inputs, after)
        yield from submission.submit(master, following.followed(template) if followed else template, tasks)


@contextlib.contextmanager
def _spooling(master: MasterClient, ids: list[str]) -> Iterator[Spooler | None]:
    """Store the output of these jobs until their turn, since `run` prints one job after another."""
    if not ids:
        yield None
        return
    with (
        tempfile.TemporaryDirectory(prefix="xparl-") as folder,
        contextlib.closing(Spooler(master, Path(folder))) as spooler,
    ):
        spooler.want(ids)
        yield spooler


def _stored_ids(pieces: Iterable[Submitted]) -> Iterator[list[str]]:
    """Yield the ids that the master has stored, and warn once if no present worker fits the jobs."""
    warned = False
    for piece in pieces:
        if piece.unfit and not warned:
            warned = True
            warn(f"no present worker could run the job, so it waits for one that can. It {piece.unfit}.")
        yield piece.ids


def _print_ids(pieces: Iterable[Submitted]) -> None:
    for ids in _stored_ids(pieces):
        with contextlib.suppress(BrokenPipeError):  # `| head -1` must not cut a sweep short.
            _write(1, "".join(f"{job}\n" for job in ids).encode())


def _write(fd: int, data: bytes) -> None:
    while data:
        data = data[os.write(fd, data) :]


@_submit_command
def submit(command_spec: CommandSpec, address: Address | None, **sources: Any) -> None:
    """Queue a command, and print its id once it is stored.

    It runs in this folder with your variables, unless --files is given. `{}` stands for the item of --each or --array.

    \b
    xparl submit --name sweep --array 0-99 -- python train.py --seed {}
    """
    plan = _plan(command_spec, **sources)
    with master_at(address, MASTER_TIMEOUT_S) as master:
        _print_ids(_submit_plan(master, command_spec, plan))


@_submit_command
def run(command_spec: CommandSpec, address: Address | None, **sources: Any) -> None:
    """Queue a command, pass on its output, and exit with its code. Ctrl-C cancels it."""
    plan = _plan(command_spec, **sources)
    ids = [task.id for _, tasks in plan for task in tasks]
    signal.signal(signal.SIGTERM, _interrupt)
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _interrupt)
    follower, code = None, 0
    with master_at(address, MASTER_TIMEOUT_S) as master, _spooling(master, ids[1:]) as spooler:
        try:
            for piece in _stored_ids(_submit_plan(master, command_spec, plan, followed=True)):
                if spooler:
                    spooler.follow(piece)
            for job in ids:
                spooled = spooler.hand_over(job) if spooler else ()
                follower = LogFollower(master, job, _write, hold=True, spooled=spooled)
                outcome = _exit_code(follower.to_the_end())
                code = code or outcome
        except KeyboardInterrupt as stop:
            signal.alarm(0)
            code = 128 + (stop.args[0] if stop.args else signal.SIGINT)
            _cancel_interrupted(master, ids, follower)
        except BrokenPipeError:
            code = 128 + signal.SIGPIPE
            _cancel_interrupted(master, ids, None)
        except ClusterError as error:
            if follower:
                raise ClusterError(f"{error}. Job {job} is not cancelled; `xparl logs -f {job}` follows it") from None
            raise
    if command_spec.files and sys.stderr.isatty():
        note(f"`xparl fetch {ids[0] if len(ids) == 1 else command_spec.label}` brings the files that were written.")
    sys.exit(code)


def _interrupt(number: int, _: object) -> None:
    """Raise again every second until the alarm is turned off, since a finalizer or C code can discard an exception."""
    signal.signal(signal.SIGALRM, lambda *_: _interrupt(number, None))
    signal.alarm(1)
    raise KeyboardInterrupt(number)


def _cancel_interrupted(master: MasterClient, ids: list[str], follower: LogFollower | None) -> None:
    master.timeout_s = _INTERRUPTED_TIMEOUT_S
    try:
        following.cancel(master, ids)
    except ClusterError as error:
        raise ClusterError(f"job {ids[0]} could not be cancelled, and goes on: {error}") from None
    if follower:
        _exit_code(follower.to_the_end())


def _exit_code(job: JobView) -> int:
    """Return the exit code as a shell would. If the code alone does not explain the end, print the reason."""
    if job.state == "succeeded":
        return 0
    if not job.plain_exit:
        note(f"Job {job.id} {job.reason}.")
    return 128 + job.signal if job.signal else job.exit_code or 1


@click.command()
@jobs_argument
@click.option("--failed", is_flag=True, help="Only those of them that failed or were cancelled.")
@address_option
def rerun(jobs: tuple[str, ...], failed: bool, address: Address | None) -> None:
    """Queue ended commands again, as they were submitted, and print the new ids.

    The master forgets a job's secret variables when it ends. Your own jobs get them anew from your environment.
    """
    with master_at(address, MASTER_TIMEOUT_S) as master:
        views = master.views(master.find(jobs))
        if failed:
            views = [view for view in views if view.state in ("failed", "cancelled")]
        for view in views:
            if view.is_live:
                raise ClusterError(f"job {view.id} is still {view.state}; wait for it, cancel it, or give --failed")
        if not views:
            note("None of them has failed.")
        pairs = [(view.id, tokens.new_id()) for view in sorted(views, key=lambda view: view.submitted_at)]
        _print_ids(_rerun_all(master, pairs))


def _rerun_all(master: MasterClient, pairs: list[tuple[str, str]]) -> Iterator[Submitted]:
    missing: set[str] = set()
    for piece in in_pieces(pairs):
        names = master.ask(m.GetSecretNames([old for old, _ in piece]), m.SecretNames).names
        secrets = tuple((name, os.environb[name]) for name in names if name in os.environb)
        queued = master.ask(m.Rerun(piece, secrets), m.Queued)
        missing.update(queued.missing)
        yield Submitted([new for _, new in piece], queued.unfit)
    if missing:
        warn(
            f"the rerun goes without {', '.join(sorted(missing))}. Variables that look like secrets are not kept "
            "after a job's end; only its own user can give them again, by setting them for `xparl rerun`."
        )
