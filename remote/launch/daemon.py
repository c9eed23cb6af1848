"""The program that a master, monitor, worker or Slurm launcher runs. Stored Slurm scripts name this module.

The configuration comes on standard input, since it may hold a token. The daemon answers with one line on standard
output once it is ready or has failed, and logs to a bounded file or, in the foreground, to standard error.
"""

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
from remote.launch.daemons import config as configs
from remote.launch.daemons.config import StartOutcome
from remote.protocol.messages import Welcome
from remote.protocol.records import printable
from remote.resources import MIB
from remote.system import host
from remote.transport import sockets
from remote.transport.connection import TransportError

log = logging.getLogger("remote.launch.daemon")

_LOGS_KEPT = 40


def main() -> int:
    config = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=configs.AnyConfig)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    sockets.raise_descriptor_limit()
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        match config:
            case configs.MasterConfig():
                _run_master(config)
            case configs.MonitorConfig():
                _run_monitor(config)
            case configs.WorkerConfig():
                _run_worker(config)
            case configs.Ticket():
                _run_worker(config.config(foreground=True))
            case configs.LauncherConfig():
                _run_launcher(config)
    except (ClusterError, OSError) as error:
        unreachable = isinstance(error, TransportError) and error.kind == "unreachable"
        if not _answer(StartOutcome(error=printable(str(error)), master_unreachable=unreachable)):
            log.error("%s", error)
        return 1
    return 0


def _run_master(config: configs.MasterConfig) -> None:
    from remote.launch.daemons import monitor_supervisor
    from remote.master.server import Master

    # By default the collector would walk every job again and again. Young objects are walked before they are many.
    gc.set_threshold(5000, 10, 2000)
    folder = _set_up_folder_and_log(config, "master.log")
    master = Master(folder, config.port, config.settings)
    local = host.Address(host.LOOPBACK, master.port)
    stored_tokens.store_token(local, master.token)

    def serve() -> None:
        _answer(StartOutcome(address=str(master.address)), config)
        log.info("the master listens on port %d", master.port)
        with monitor_supervisor.kept_running(config, local, master.token.reveal()):
            master.run()

    _serve_recorded(daemon_records.Daemon.of_this_process("master", local), master.stop, serve)


def _run_monitor(config: configs.MonitorConfig) -> None:
    from remote.monitor.server import Monitor

    folder = _set_up_folder_and_log(config, "monitor.log")
    local = host.Address(host.LOOPBACK, config.master_port)
    monitor = Monitor(socket.socket(fileno=config.listener), local, Token.parse(config.token, "the config"), folder)
    monitor.connect()

    def serve() -> None:
        _answer(StartOutcome(), config)
        monitor.run()

    _serve_recorded(daemon_records.Daemon.of_this_process("monitor", local), monitor.stop, serve)


def _run_worker(config: configs.WorkerConfig) -> None:
    from remote.launch.slurm import allocation
    from remote.worker.server import Worker

    folder = _set_up_folder_and_log(config, f"worker-{os.getpid()}.log")
    address = host.Address.parse(config.address)
    try:
        address.resolved()
    except ClusterError as error:
        raise TransportError(str(error), "unreachable") from None
    access, welcome = find_master.sign_in(address, config.token)
    options, remarks, stop_reason = config.options, list[str](), "was stopped"
    if found := allocation.find(os.environ):
        options, remarks = allocation.fit_options(options, found, with_gpus=config.launched)
        if config.launched:
            stop_reason = f"was stopped: Slurm job {found.job} was cancelled or ran out of time"
        if not config.foreground:
            remarks.append(f"It ends with Slurm job {found.job}. In a job's script, add --foreground to keep both.")
    worker = Worker(access, welcome, options, folder)
    spec, offer = worker.spec, configs.describe_offer(worker.spec.cpu, worker.spec.gpus, worker.spec.custom)

    def ready() -> None:
        _answer(StartOutcome(worker=spec.id, offer=offer, remarks=worker.remarks + remarks), config)
        log.info("worker %s has joined %s with %s", spec.id, address, offer)

    record = daemon_records.Daemon.of_this_process("worker", _recorded_address(address, welcome), config.with_master)
    _serve_recorded(record, lambda: worker.stop(stop_reason), lambda: worker.run(ready))


def _run_launcher(config: configs.LauncherConfig) -> None:
    from remote.launch.slurm.launcher import SlurmLauncher

    _set_up_folder_and_log(config, f"launcher-{os.getpid()}.log")
    address = host.Address.parse(config.ticket.address)
    access, welcome = find_master.sign_in(address, config.ticket.token)
    launcher = SlurmLauncher(config, access, welcome)
    record = daemon_records.Daemon.of_this_process("launcher", _recorded_address(address, welcome))
    _serve_recorded(record, launcher.stop, lambda: launcher.run(record, lambda outcome: _answer(outcome, config)))


def _recorded_address(master: host.Address, welcome: Welcome) -> host.Address:
    """A master on this machine is recorded under its loopback address, whichever address was used to reach it."""
    return host.Address(host.LOOPBACK, master.port) if welcome.machine == host.machine_id() else master


def _set_up_folder_and_log(config: configs.DaemonConfig, log_name: str) -> Path:
    folder = locations.private_folder(Path(os.fsdecode(config.folder)))
    handler: logging.Handler = logging.StreamHandler()
    if not config.foreground:
        logs = locations.private_folder(folder / "logs")
        for old in sorted(logs.glob("*-*"), key=lambda path: -path.stat().st_mtime)[_LOGS_KEPT:]:
            old.unlink(missing_ok=True)
        handler = logging.handlers.RotatingFileHandler(logs / log_name, "a", 4 * MIB, 1, "utf-8", errors="replace")
        sys.excepthook = lambda *error: log.critical("crashed", exc_info=error) or sys.__excepthook__(*error)  # type: ignore[func-returns-value]
    logging.raiseExceptions = False  # A full disk must not stop the daemon.
    level = logging.DEBUG if config.debug else logging.INFO
    logging.basicConfig(level=level, format="%(asctime)s %(levelname)s %(message)s", handlers=[handler])
    return folder


def _serve_recorded(daemon: daemon_records.Daemon, stop: Callable[[], None], serve: Callable[[], None]) -> None:
    """Serve until a signal comes, with a record on disk by which `xparl stop` finds this process."""
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stop())
    daemon.record()
    try:
        serve()
    finally:
        daemon.erase()


def _answer(outcome: StartOutcome, config: configs.DaemonConfig | None = None) -> bool:
    """Answer the process that started this one, and release its pipes. Return False if it was answered before."""
    if os.path.samestat(os.fstat(0), os.fstat(1)):  # Both are /dev/null after the first answer.
        return False
    try:
        os.write(1, msgspec.json.encode(outcome) + b"\n")
    except BrokenPipeError:
        pass
    devnull = os.open(os.devnull, os.O_WRONLY)
    for fd in (1, 2) if config and not config.foreground else (1,):
        os.dup2(devnull, fd)
    os.close(devnull)
    return True


if __name__ == "__main__":
    code = main()
    gc.freeze()  # This spares `xparl stop` the wait for a last collection of every imported object.
    sys.exit(code)
