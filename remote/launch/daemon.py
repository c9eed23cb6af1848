"""A master, monitor, worker or launcher as a process of its own. Run as `python -m`, by `daemons` or by Slurm.

Its order comes on standard input, since it may hold a token. It answers with one line on standard output, once it is
ready or has failed, and logs to a bounded file or, in the foreground, to standard error.
"""

from __future__ import annotations

import gc
import logging
import logging.handlers
import os
import signal
import socket
import sys
from collections.abc import Callable
from pathlib import Path

import msgspec

from remote.access import find_master
from remote.credentials.tokens import Token
from remote.exceptions import ClusterError
from remote.home import daemon_records, locations, stored_tokens
from remote.launch.daemons.config import (
    DaemonConfig,
    LauncherConfig,
    MasterConfig,
    MonitorConfig,
    StartOutcome,
    Ticket,
    WorkerConfig,
    describe_offer,
)
from remote.protocol.messages import Welcome
from remote.protocol.records import printable
from remote.resources import MIB
from remote.system import host
from remote.transport import sockets
from remote.transport.connection import TransportError

log = logging.getLogger("remote.launch.daemon")

_AnyConfig = MasterConfig | MonitorConfig | WorkerConfig | LauncherConfig | Ticket


def main() -> int:
    config = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=_AnyConfig)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    sockets.raise_descriptor_limit()
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        match config:
            case MasterConfig():
                _run_master(config)
            case MonitorConfig():
                _run_monitor(config)
            case WorkerConfig():
                _run_worker(config)
            case Ticket():
                _run_worker(config.config(foreground=True))
            case LauncherConfig():
                _run_launcher(config)
    except (ClusterError, OSError) as error:
        unreachable = isinstance(error, TransportError) and error.kind == "unreachable"
        if not _answer(StartOutcome(error=printable(str(error)), master_unreachable=unreachable)):
            log.error("%s", error)
        return 1
    return 0


def _run_master(config: MasterConfig) -> None:
    from remote.launch.daemons import monitor_supervisor
    from remote.master.server import Master

    gc.set_threshold(50_000, 20, 100)  # by default the collector walks every waiting job again and again
    folder = _settle_in(config, "master.log")
    master = Master(folder, config.port, config.settings)
    local = host.Address(host.LOOPBACK, master.port)
    stored_tokens.store_token(local, master.token)

    def serve() -> None:
        _answer(StartOutcome(address=str(master.address)), config)
        log.info("the master listens on port %d", master.port)
        with monitor_supervisor.kept_running(config, local, master.token.reveal()):
            master.run()

    _recorded(daemon_records.Daemon.of_this_process("master", local), master.stop, serve)


def _run_monitor(config: MonitorConfig) -> None:
    from remote.monitor.server import Monitor

    folder = _settle_in(config, "monitor.log")
    local = host.Address(host.LOOPBACK, config.master_port)
    monitor = Monitor(socket.socket(fileno=config.listener), local, Token.parse(config.token, "the order"), folder)
    monitor.connect()

    def serve() -> None:
        _answer(StartOutcome(), config)
        monitor.run()

    _recorded(daemon_records.Daemon.of_this_process("monitor", local), monitor.stop, serve)


def _run_worker(config: WorkerConfig) -> None:
    from remote.launch.slurm import allocation
    from remote.worker.server import Worker

    folder = _settle_in(config, f"worker-{os.getpid()}.log")
    address = host.Address.parse(config.address)
    try:
        address.resolved()
    except ClusterError as error:
        raise TransportError(str(error), "unreachable") from None
    access, welcome = find_master.sign_in(address, config.token)
    options, remarks, why = config.options, list[str](), "was stopped"
    if found := allocation.find(os.environ):
        options, remarks = allocation.fitted(options, found, with_gpus=config.launched)
        why = f"was stopped: Slurm job {found.job} was cancelled or ran out of time" if config.launched else why
        if not config.foreground:
            remarks.append(f"It ends with Slurm job {found.job}. In a job's script, add --foreground to keep both.")
    worker = Worker(access, welcome, options, folder)
    spec, offer = worker.spec, describe_offer(worker.spec)

    def ready() -> None:
        _answer(StartOutcome(worker=spec.id, offer=offer, remarks=worker.remarks + remarks), config)
        log.info("worker %s has joined %s with %s", spec.id, address, offer)

    record = daemon_records.Daemon.of_this_process("worker", _known_as(address, welcome), config.with_master)
    _recorded(record, lambda: worker.stop(why), lambda: worker.run(ready))


def _run_launcher(config: LauncherConfig) -> None:
    from remote.launch.slurm.launcher import SlurmLauncher

    _settle_in(config, f"launcher-{os.getpid()}.log")
    address = host.Address.parse(config.ticket.address)
    access, welcome = find_master.sign_in(address, config.ticket.token)
    launcher = SlurmLauncher(config, access, welcome)
    record = daemon_records.Daemon.of_this_process("launcher", _known_as(address, welcome))
    _recorded(record, launcher.stop, lambda: launcher.run(record, lambda outcome: _answer(outcome, config)))


def _known_as(master: host.Address, welcome: Welcome) -> host.Address:
    return host.Address(host.LOOPBACK, master.port) if welcome.machine == host.machine_id() else master


def _settle_in(config: DaemonConfig, log_name: str) -> Path:
    folder = locations.private_folder(Path(os.fsdecode(config.folder)))
    handler: logging.Handler = logging.StreamHandler()
    if not config.foreground:
        logs = locations.private_folder(folder / "logs")
        for old in sorted(logs.glob("*-*"), key=lambda path: -path.stat().st_mtime)[40:]:
            old.unlink(missing_ok=True)
        handler = logging.handlers.RotatingFileHandler(logs / log_name, "a", 4 * MIB, 1, "utf-8", errors="replace")
        sys.excepthook = lambda *error: log.critical("crashed", exc_info=error) or sys.__excepthook__(*error)  # type: ignore[func-returns-value]
    logging.raiseExceptions = False  # a full disk must not stop us
    level = logging.DEBUG if config.debug else logging.INFO
    logging.basicConfig(level=level, format="%(asctime)s %(levelname)s %(message)s", handlers=[handler])
    return folder


def _recorded(daemon: daemon_records.Daemon, stop: Callable[[], None], serve: Callable[[], None]) -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stop())
    daemon.record()
    try:
        serve()
    finally:
        daemon.erase()


def _answer(outcome: StartOutcome, config: DaemonConfig | None = None) -> bool:
    """Tell whoever started us, then let go of their pipes. Returns False if they have been told already."""
    if os.path.samestat(os.fstat(0), os.fstat(1)):
        return False
    try:
        os.write(1, msgspec.json.encode(outcome) + b"\n")
    except BrokenPipeError:
        pass
    nowhere = os.open(os.devnull, os.O_WRONLY)
    for fd in (1, 2) if config and not config.foreground else (1,):
        os.dup2(nowhere, fd)
    os.close(nowhere)
    return True


if __name__ == "__main__":
    code = main()
    gc.freeze()  # `xparl stop` need not wait while all that we imported is collected
    sys.exit(code)
