"""`xparl replay`: submits the jobs of a trace at their times, and reports how they fared."""

import contextlib
import importlib.util
import re
import signal
import sys
from pathlib import Path

import click

from remote.batch.replay import trace
from remote.batch.replay.command import ReplayCommand
from remote.batch.replay.outcome import outcomes
from remote.batch.replay.replayer import ReplayedJob, Replayer
from remote.batch.replay.report import ReplayReport
from remote.cli.connecting import MASTER_TIMEOUT_S, master_at
from remote.cli.flags import address_option
from remote.cli.output import note, print_json, print_table, warn
from remote.resources import format_duration
from remote.system.host import Address

_HEADERS = ("LINE", "NAME", "PRIORITY", "ID", "STATE", "WAIT S", "RUN S", "ITERATIONS/S")


@click.command()
@click.argument("path", metavar="TRACE.csv", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--command", "template", required=True, metavar="TEMPLATE", help="In quotes: 'train.py {model_name}'.")
@click.option(
    "--output",
    type=click.Path(readable=False, path_type=Path),
    metavar="RESULTS.csv",
    help="The plot goes beside it. [default: TRACE-results.csv, here]",
)
@click.option("--dry_run", is_flag=True, help="Only print the jobs, as JSON. This needs no cluster.")
@address_option
def replay(path: Path, template: str, output: Path | None, dry_run: bool, address: Address | None) -> None:
    """Submit each job of a trace at its time, and record its wait, run time and throughput.

    {column} in the command stands for the job's value in that column. Ctrl-C cancels the jobs, and keeps the results so
    far. The exit code is 0 only if all succeeded.
    """
    columns, jobs = trace.read(path, warn)
    command, name = ReplayCommand(template, columns, warn), re.sub(r"[^\w.-]+", "_", f"replay-{path.stem}")[:200]
    runs = [ReplayedJob.of(job, command, name) for job in jobs]
    if dry_run:
        print_json([_as_json(run) for run in runs])
        return
    report = ReplayReport(output or Path(f"{path.stem}-results.csv"), bool(importlib.util.find_spec("matplotlib")))
    report.check(path)
    if not report.plot_path:
        warn("there will be no plot, since matplotlib is not installed. `pip install matplotlib` brings it.")
    if "iterations" not in columns:
        warn("there will be no throughput, since the trace has no column `iterations`.")
    with master_at(address, MASTER_TIMEOUT_S) as master:
        replayer = Replayer(master, runs, warn)
        signals = _stop_on_signals(replayer)
        note(f"Replaying {len(runs)} job(s) as {name}, the last after {format_duration(jobs[-1].submit_s)}.")
        with contextlib.ExitStack() as afterwards:  # These run in reverse order, each even if another raises.
            afterwards.callback(_show, runs)
            afterwards.callback(_save, report, runs)
            afterwards.callback(replayer.cancel_the_rest)
            for ended in replayer.play():
                with contextlib.suppress(OSError):  # If the error lasts, `_save` reports it.
                    report.write_results(runs)
                for view in (run.view for run in ended if run.view):
                    note(f"Job {view.id} ({view.item}) {'succeeded' if view.state == 'succeeded' else view.reason}.")
    sys.exit(128 + signals[0] if signals else int(not all(run.view and run.view.state == "succeeded" for run in runs)))


def _as_json(run: ReplayedJob) -> dict[str, object]:
    job = run.job
    return {
        "submit_time": job.submit_s,
        "priority": job.priority,
        "n_gpu": job.n_gpu,
        "env": job.env,
        "command": [word.decode(errors="backslashreplace") for word in run.task.argv],
        "columns": dict(sorted(job.row.cells.items())),
    }


def _stop_on_signals(replayer: Replayer) -> list[int]:
    """Stop the replay on a signal. The returned list collects the signals' numbers."""
    received: list[int] = []

    def stop(number: int, _: object) -> None:
        received.append(number)
        replayer.stop()

    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        number = getattr(signal, name, None)  # Windows has no SIGHUP.
        if number and not (name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN):  # nohup ignores it.
            signal.signal(number, stop)
    return received


def _save(report: ReplayReport, runs: list[ReplayedJob]) -> None:
    """If no job reached the master, keep an earlier replay's files rather than overwrite them with nothing."""
    if any(run.view for run in runs):
        report.write_results(runs)
        report.write_plot(runs)
        note(f"Wrote {' and '.join(map(str, filter(None, (report.path, report.plot_path))))}.")


def _show(runs: list[ReplayedJob]) -> None:
    rows = []
    for run, outcome in zip(runs, outcomes(runs), strict=True):
        measured = outcome.job, outcome.state, outcome.wait_s, outcome.run_s, outcome.iterations_per_s
        rows.append((run.job.row.line, run.job.title, run.job.row.cells["priority"], *measured))
    print_table("", _HEADERS, rows)
