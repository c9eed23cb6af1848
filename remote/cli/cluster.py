"""`start`, `connect` and `stop`."""

from __future__ import annotations

import contextlib

import click

from remote.access import find_master
from remote.cli.common import NO_CLUSTER, Parsed, address_option, find_address
from remote.cli.worker_flags import Flags, duration, ip_address, worker_flags
from remote.exceptions import ClusterError
from remote.home import daemon_records, stored_tokens
from remote.launch.daemons import monitor_supervisor, saved_flags, start_stop
from remote.launch.daemons.config import MasterConfig, WorkerConfig
from remote.launch.slurm import launch_folder
from remote.protocol.records import Settings
from remote.system import host
from remote.system.host import Address

_PORT = click.IntRange(1, 65535)
_DEFAULTS = Settings()
_EVERYWHERE = "0.0.0.0"


def _timeout(text: str) -> float:
    if not 1 <= (seconds := duration(text)) <= 86_400:
        raise ValueError(f"it must be between 1 s and a day, not {text!r}")
    return seconds


@click.command()
@click.option(
    "--port", type=_PORT, metavar="PORT", default=host.DEFAULT_PORT, show_default=True, help="The master's port."
)
@click.option(
    "--host", "ip", type=Parsed("IP", ip_address), help="Listen only here and on loopback.  [default: everywhere]"
)
@click.option(
    "--monitor_port",
    type=_PORT,
    metavar="PORT",
    help="The web monitor's port.  [default: last time's; else port + 100, or the next free one]",
)
@click.option(
    "--monitor_host",
    type=Parsed("IP", ip_address),
    default=host.LOOPBACK,
    show_default=True,
    help="Where the monitor listens; 0.0.0.0 is everywhere. It speaks plain HTTP.",
)
@click.option("--no_monitor", is_flag=True, help="Start no web monitor, as on a login node that limits its users.")
@click.option(
    "--no_encryption",
    is_flag=True,
    help="Do not encrypt calls to actors; tokens are still checked. For a trusted network.",
)
@click.option(
    "--worker_timeout",
    type=Parsed("TIME", _timeout),
    default=f"{_DEFAULTS.worker_timeout_s:g}s",
    show_default=True,
    help="Give up on a worker that is silent for this long.",
)
@click.option(
    "--client_timeout",
    type=Parsed("TIME", _timeout),
    default=f"{_DEFAULTS.client_timeout_s:g}s",
    show_default=True,
    help="Give up on a client whose machine is silent for this long.",
)
@worker_flags
def start(
    port: int,
    ip: str | None,
    monitor_port: int | None,
    monitor_host: str,
    no_monitor: bool,
    no_encryption: bool,
    worker_timeout: float,
    client_timeout: float,
    flags: Flags,
) -> None:
    """Start a master, its web monitor, and a worker on this machine.

    After a crash of the master, run it again: the cluster goes on where it was. --state_dir and --monitor_port are
    remembered for the port.
    """
    if no_monitor and (monitor_port or monitor_host != host.LOOPBACK):
        raise click.UsageError("--no_monitor cannot go with --monitor_port or --monitor_host")
    local = Address(host.LOOPBACK, port)
    running = [daemon for daemon in daemon_records.running_daemons() if daemon.address == str(local)]
    if any(daemon.role == "master" for daemon in running):
        raise ClusterError(
            f"port {port} is in use: your cluster already runs there. `xparl stop --port {port}` ends it"
        )
    kept = saved_flags.fill_in(port, flags.state_dir, monitor_port)
    recalled = [f"Its state is in {kept.folder}, as last time."] if kept.folder and not flags.state_dir else []
    flags, monitor_port = flags._replace(state_dir=kept.folder), kept.monitor_port
    monitor_supervisor.stop(local)  # left by a master that crashed; its pages and its history carry over to the new one
    bound, options = "" if ip in (None, _EVERYWHERE) else str(ip), flags.options
    listening = contextlib.nullcontext() if no_monitor else monitor_supervisor.listen(monitor_host, monitor_port, port)
    with start_stop.supervised(flags.foreground) as started, listening as listener:
        where = Address(*listener.getsockname()) if listener else None
        settings = Settings(bound, not no_encryption, worker_timeout, client_timeout, _url(where, bound))
        config = MasterConfig(port, settings, where, **flags.daemon_fields(port))
        master, outcome = start_stop.start(config)
        started.append(master)
        saved_flags.save(port, kept)
        lines = [f"The cluster is running at {outcome.address}.", *recalled]
        token = stored_tokens.stored_token(local).reveal()
        launching = monitor_supervisor.launch(config, token, listener) if listener else contextlib.nullcontext()
        with launching as starting:  # side by side with the worker
            if any(daemon.with_master for daemon in running):
                lines.append("The worker on this machine is still running, and rejoins.")
            elif options.cpu != 0 or options.gpu_num or options.gpu_ids:
                lines += _start_worker(local, token, flags, started, with_master=True)
            else:
                from remote.worker.server import find_gpus

                lines += ["No worker runs on this machine.", *find_gpus(options)[1]]
            if starting:
                started.append(starting.ready()[0])
        if where:
            usual = port + monitor_supervisor.PORT_OFFSET
            remark = "" if where.port in (monitor_port, usual) else f" (port {usual} is not available)"
            lines.append(f"The monitor is at {settings.monitor_url}{remark}.")
        click.echo("\n".join([*lines, "", _how_to_join(Address.parse(outcome.address), monitored=bool(where))]))


def _url(where: Address | None, bound: str) -> str | None:
    if where and where.host == _EVERYWHERE:
        where = where._replace(host=bound or host.outward_address())
    return f"http://{where}" if where else None


def _how_to_join(address: Address, monitored: bool) -> str:
    opening = "Open the monitor:     xparl monitor\n" if monitored else ""
    if host.is_loopback(address.host):
        joining = (
            f"Add a worker:         xparl connect --address {address}\n"
            "That address is loopback, so other machines reach the cluster only through a tunnel."
        )
    else:
        joining = (
            f"Add a machine:        xparl connect --address {address}\n"
            f"Without a shared home, first run `xparl login {address}` there, with what `xparl token` prints here."
        )
    return (
        f'From Python:          remote.connect("{address}")\n'
        "Run a command:        xparl run -- hostname\n"
        f"{joining}\n"
        f"{opening}"
        f"Stop the cluster:     xparl stop --port {address.port}"
    )


@click.command()
@address_option
@worker_flags
def connect(address: Address | None, flags: Flags) -> None:
    """Add this machine to a cluster as a worker."""
    access, _ = find_master.sign_in(find_address(address))
    with start_stop.supervised(flags.foreground) as started:
        click.echo("\n".join(_start_worker(access.address, access.token.reveal(), flags, started)))


def _start_worker(
    address: Address, token: str, flags: Flags, started: start_stop.Started, with_master: bool = False
) -> list[str]:
    config = WorkerConfig(str(address), token, flags.options, with_master, **flags.daemon_fields(address.port))
    process, outcome = start_stop.start(config)
    started.append(process)
    return [f"Worker {outcome.worker} offers {outcome.offer} of {host.hostname()}.", *outcome.remarks]


@click.command()
@click.option(
    "--port",
    type=_PORT,
    metavar="PORT",
    help="Only the cluster with this port.  [default: all of yours on this machine]",
)
def stop(port: int | None) -> None:
    """Stop your masters, monitors, workers and Slurm launches on this machine.

    A master's workers, on any machine, stop with it, and its Slurm allocations are cancelled.
    """

    def is_meant(daemon: daemon_records.Daemon) -> bool:
        return port in (None, Address.parse(daemon.address).port)

    running = list(filter(is_meant, daemon_records.running_daemons()))
    start_stop.stop(running)
    stopped = sorted(f"Stopped the {daemon.role} of {daemon.address}." for daemon in running)
    abandoned = [launch for launcher, launch in launch_folder.abandoned() if is_meant(launcher)]
    if stopped or not abandoned:
        click.echo("\n".join(stopped) or NO_CLUSTER)
    for launch in abandoned:
        launch.close()
        click.echo(f"Cancelled the Slurm jobs named {launch.jobs.name}.")
