"""`xparl start`, `connect` and `stop`: this machine's daemons."""

import contextlib
import functools
from collections.abc import Callable

import click

from remote.access import find_master
from remote.cli.connecting import NO_CLUSTER, find_address
from remote.cli.flags import Parsed, address_option, duration, time_option
from remote.cli.worker_flags import Flags, ip_address, worker_flags
from remote.exceptions import ClusterError
from remote.home import daemon_records, stored_tokens
from remote.launch.daemons import monitor_supervisor, saved_flags, start_stop
from remote.launch.daemons.config import MasterConfig, WorkerConfig
from remote.launch.slurm import launch_folder
from remote.protocol.records import Settings
from remote.system import host
from remote.system.host import Address

_port_option = functools.partial(click.option, type=click.IntRange(1, 65535), metavar="PORT", show_default=True)
_DEFAULTS = Settings()
_IP = Parsed("IP", ip_address)
_EVERYWHERE = "0.0.0.0"


def _timeout(text: str) -> float:
    seconds = duration(text)
    if not 1 <= seconds <= 86_400:
        raise ValueError(f"it must be between 1 s and a day, not {text!r}")
    return seconds


def _timeout_option(name: str, default_s: float, text: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    return time_option(name, type=Parsed("TIME", _timeout), default=f"{default_s:g}s", help=text)


@click.command()
@_port_option("--port", default=host.DEFAULT_PORT, help="The master's port.")
@click.option("--host", "ip", type=_IP, help="Listen only here and on loopback.  [default: everywhere]")
@_port_option("--monitor_port", help="The web monitor's port.  [default: as last time, else port + 100 or above]")
@click.option(
    "--monitor_host",
    type=_IP,
    default=host.LOOPBACK,
    show_default=True,
    help="Where the monitor listens; 0.0.0.0 is everywhere. It speaks plain HTTP.",
)
@click.option("--no_monitor", is_flag=True, help="Start no web monitor, as on a login node that limits its users.")
@click.option("--no_encryption", is_flag=True, help="On a trusted network: check tokens, but do not encrypt calls.")
@_timeout_option("--worker_timeout", _DEFAULTS.worker_timeout_s, "Give up on a worker that is silent for this long.")
@_timeout_option("--client_timeout", _DEFAULTS.client_timeout_s, "Give up on a client whose host is silent this long.")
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

    After a crash of the master, run it again: the cluster resumes where it was. --state_dir and --monitor_port are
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
    saved = saved_flags.fill_in(port, flags.state_dir, monitor_port)
    recalled = [f"Its state is in {saved.folder}, as last time."] if saved.folder and not flags.state_dir else []
    flags, monitor_port = flags._replace(state_dir=saved.folder), saved.monitor_port
    # A master that crashed leaves its monitor running. Open pages and the history carry over to the new monitor.
    monitor_supervisor.stop(local)
    bound, options = "" if ip in (None, _EVERYWHERE) else str(ip), flags.options
    listening = contextlib.nullcontext() if no_monitor else monitor_supervisor.listen(monitor_host, monitor_port, port)
    with start_stop.supervised(flags.foreground) as started, listening as listener:
        monitor = Address(*listener.getsockname()) if listener else None
        settings = Settings(bound, not no_encryption, worker_timeout, client_timeout, _monitor_url(monitor, bound))
        config = MasterConfig(port, settings, monitor, **flags.daemon_fields(port))
        master, outcome = start_stop.start(config)
        started.append(master)
        saved_flags.save(port, saved)
        lines = [f"The cluster is running at {outcome.address}.", *recalled]
        token = stored_tokens.stored_token(local).reveal()
        launching = monitor_supervisor.launch(config, token, listener) if listener else contextlib.nullcontext()
        with launching as starting:  # The monitor starts while the worker does.
            if any(daemon.with_master for daemon in running):
                lines.append("The worker on this machine is still running, and rejoins.")
            elif options.cpu != 0 or options.gpu_num or options.gpu_ids or options.custom:
                lines += _start_worker(local, token, flags, started, with_master=True)
            else:
                from remote.worker.server import find_gpus

                lines += ["No worker runs on this machine.", *find_gpus(options)[1]]
            if starting:
                started.append(starting.ready()[0])
        if monitor:
            usual = port + monitor_supervisor.PORT_OFFSET
            remark = "" if monitor.port in (monitor_port, usual) else f" (port {usual} is not available)"
            lines.append(f"The monitor is at {settings.monitor_url}{remark}.")
        click.echo("\n".join([*lines, "", _how_to_join(Address.parse(outcome.address), monitored=bool(monitor))]))


def _monitor_url(monitor: Address | None, bound: str) -> str | None:
    if monitor and monitor.host == _EVERYWHERE:
        monitor = monitor._replace(host=bound or host.outward_address())
    return f"http://{monitor}" if monitor else None


def _how_to_join(address: Address, monitored: bool) -> str:
    opening = "Open the monitor:     xparl monitor\n" if monitored else ""
    hint = f"Without a shared home, first run `xparl login {address}` there, with what `xparl token` prints here."
    label = "Add a machine:"
    if host.is_loopback(address.host):
        hint = "That address is loopback, so other machines reach the cluster only through a tunnel."
        label = "Add a worker:"
    return (
        f'From Python:          remote.connect("{address}")\n'
        "Run a command:        xparl run -- hostname\n"
        f"{label:21} xparl connect --address {address}\n"
        f"{hint}\n"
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
@_port_option("--port", help="Only the cluster with this port.  [default: all of yours on this machine]")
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
