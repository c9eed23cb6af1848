"""The `xparl` command."""

from __future__ import annotations

import sys

import click

from remote._version import VERSION
from remote.cli import cluster, doctor, draining, drop, jobs, monitor, queue, status, submit, tokens
from remote.exceptions import ClusterError

_SETTINGS = {
    "help_option_names": ["-h", "--help"],
    "max_content_width": 110,
    "token_normalize_func": lambda name: name.replace("-", "_"),
}


@click.group(context_settings=_SETTINGS)
@click.version_option(VERSION, prog_name="xparl")
def xparl() -> None:
    """Share CPUs and GPUs among remote actors and batch jobs.

    Every flag takes both spellings: --cpu_num and --cpu-num.
    """


for _command in (
    *(cluster.start, cluster.connect, cluster.stop, status.status, monitor.monitor, doctor.doctor),
    *(tokens.token, tokens.login),
    *(submit.submit, submit.run, submit.rerun, queue.queue, queue.wait, queue.shares),
    *(jobs.logs, jobs.fetch, jobs.cancel, jobs.explain, jobs.stack),
    *(draining.drain, draining.resume),
    drop.watch,
):
    xparl.add_command(_command)


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        xparl(prog_name="xparl")
    except (ClusterError, OSError, ValueError) as error:
        click.echo(f"Error: {error}", err=True)
        sys.exit(1)
