"""`xparl launch ssh` and `xparl launch slurm`: workers on other machines."""

import math
import os
from collections import Counter
from typing import TextIO

import click
from msgspec.structs import replace

from remote.access import find_master
from remote.cli.connecting import cluster_at, find_address
from remote.cli.flags import address_option, time_option
from remote.cli.output import note, plain
from remote.cli.worker_flags import Flags, unlisted, worker_flags
from remote.exceptions import ClusterError
from remote.launch.daemons import start_stop
from remote.launch.daemons.config import LauncherConfig, Ticket
from remote.launch.slurm import commands as slurm
from remote.launch.ssh import hosts_file
from remote.launch.worker_access import WorkerAccess
from remote.protocol import messages as m
from remote.resources import UNIT, format_duration
from remote.system.host import Address


@click.group()
def launch() -> None:
    """Start workers on other machines."""


def _ticket(address: Address, flags: Flags, token: str = "") -> Ticket:
    return Ticket(str(address), token, flags.options, os.fsencode(flags.state_dir or ""), flags.debug)


@unlisted("foreground")
@launch.command("ssh")
@click.option(
    "--hosts",
    type=click.File(encoding="utf-8-sig", errors="surrogateescape"),
    metavar="FILE",
    required=True,
    help="One HOST or USER@HOST:PORT on each line; - is standard input.",
)
@click.option("--python", metavar="PATH", help="The hosts' interpreter.  [default: this one's path, else python3]")
@time_option("--timeout", default="60s", help="How long each host may take.")
@address_option
@worker_flags
def over_ssh(hosts: TextIO, python: str | None, timeout: float, address: Address | None, flags: Flags) -> None:
    """Start a worker on each host that has none yet, through your ssh.

    The flags of `connect` apply on each host. It exits with 1 if any host failed.
    """
    import asyncio  # This is slow to import, and no other command needs it.

    from remote.launch.ssh import launcher

    def report(result: launcher.HostResult) -> None:
        counts[result.state] += 1
        click.echo(plain(f"{str(result.login).ljust(width)}  {result.state}: {result.text}"))
        for remark in result.remarks:
            click.echo(plain(f"{'':{width}}  {remark}"))

    logins = hosts_file.read(hosts, hosts.name)
    if flags.foreground:
        raise click.UsageError("Workers over SSH run in the background; leave out --foreground.")
    if flags.options.advertise and len(logins) > 1:
        raise click.UsageError(f"--advertise is one host's address, and {hosts.name} names {len(logins)}.")
    counts, width = Counter[str](), max(len(str(login)) for login in logins)
    with cluster_at(address) as cluster:
        worker_access = WorkerAccess(*cluster)
        workers = cluster.master.ask(m.GetWorkers(), m.Workers).workers
        ticket = _ticket(worker_access.address(), flags)
        asyncio.run(launcher.SshLauncher(worker_access, workers, ticket, python, timeout, report).run(logins))
    summary = ", ".join(f"{counts[state]} {state}" for state in ("joined", "already there", "failed") if counts[state])
    if unsettled := len(logins) - counts.total():
        raise ClusterError(f"interrupted, and nothing is left on {unsettled} host(s){summary and '; '}{summary}")
    if counts["failed"]:
        raise ClusterError(f"{summary}. Run it again to add only the missing hosts")
    click.echo(f"{summary}.")


@unlisted("gpu", "advertise")
@launch.command("slurm")
@click.option("--workers", type=click.IntRange(0, 10_000), metavar="N", required=True, help="How many to submit now.")
@click.option(
    "--max_workers",
    type=click.IntRange(1, 10_000),
    metavar="M",
    help="Add workers while requests wait, up to M in all. Added workers leave after --idle_timeout, by default 5m.",
)
@time_option("--wait", default="30s", help="How long to wait for the first workers. Pending ones join later.")
@address_option
@worker_flags
@click.argument("arguments", metavar="[-- SBATCH_ARGS]", nargs=-1)
def on_slurm(
    workers: int,
    max_workers: int | None,
    wait: float,
    arguments: tuple[str, ...],
    address: Address | None,
    flags: Flags,
) -> None:
    """Submit workers with sbatch, one allocation each. Stopping the cluster cancels them.

    A worker offers the CPUs, memory and GPUs of its allocation; --cpu_num and --gpu_num ask Slurm for that many.
    What follows `--` goes to sbatch:

    \b
    xparl launch slurm --workers 2 --max_workers 8 -- --partition gpu --gpus 1 --mem 32G --time 4:00:00
    """
    options = flags.options
    if not (workers or max_workers) or workers > (max_workers or workers):
        raise click.UsageError("--max_workers must be at least --workers, and one of them above 0.")
    if options.gpu_ids or options.advertise:
        raise click.UsageError("Slurm chooses the nodes and the GPUs, so --gpu and --advertise have no use here.")
    slurm.check_arguments(arguments)
    asked = [f"--cpus-per-task={math.ceil(options.cpu / UNIT)}"] if options.cpu else []
    try:
        asked += slurm.with_gpus(arguments, options.gpu_num) if options.gpu_num else arguments
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    flags = flags._replace(options=replace(options, cpu=0 if options.cpu == 0 else None))
    access, _ = find_master.sign_in(find_address(address))
    ticket, fields = _ticket(access.address, flags, access.token.reveal()), flags.daemon_fields(access.address.port)
    sbatch_arguments = list(map(os.fsencode, asked))
    config = LauncherConfig(ticket, workers, max_workers or 0, sbatch_arguments, os.getcwdb(), wait, **fields)
    with start_stop.supervised(flags.foreground) as started:
        if workers and wait:
            note(f"Submitting {workers} worker(s), and waiting up to {format_duration(wait)} for them to join.")
        process, outcome = start_stop.start(config)
        started.append(process)
        if not flags.foreground:
            for line in outcome.remarks:
                click.echo(plain(line))
            log = f"{os.fsdecode(config.folder)}/logs/launcher-{process.pid}.log"
            click.echo(f"What Slurm does from here on is logged in {log}")
    if outcome.failed_workers:
        raise ClusterError(f"{outcome.failed_workers} of {workers} workers did not start; the others stay")
