"""The worker's event loop, which feeds events to `state.WorkerState` and carries out its actions."""

from __future__ import annotations

import ctypes
import logging
import math
import os
import socket
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from remote._version import VERSION
from remote.access.find_master import Access
from remote.credentials import tokens
from remote.exceptions import ClusterError
from remote.home.locations import private_folder
from remote.job_protocol import messages as job_messages
from remote.protocol import messages as m
from remote.protocol.records import Gpu, Report, WorkerLoad, WorkerSpec
from remote.resources import UNIT
from remote.system import host, linux
from remote.transport.backoff import Backoff
from remote.transport.connection import Connection, TransportError
from remote.transport.event_loop import EventLoop
from remote.transport.invariants import StateGuard
from remote.transport.listener import Listener
from remote.transport.sealed_port import SealedPort
from remote.transport.session import master_target
from remote.transport.sockets import new_context
from remote.worker import sealed_requests
from remote.worker.backup_heartbeat import BackupHeartbeat
from remote.worker.client_requests import ClientRequests
from remote.worker.disk.disk_watch import DiskWatch
from remote.worker.disk.job_folders import TOUCH_PERIOD_S, storage_id
from remote.worker.disk.socket_folder import SocketFolder
from remote.worker.disk.unfetched_counter import UnfetchedCounter
from remote.worker.file_requests import FileRequests
from remote.worker.jobs.preforked_template import PreforkedTemplate
from remote.worker.jobs.spawn_message import JobContext
from remote.worker.jobs.templates import Template
from remote.worker.machine import gpu_inventory, hardware
from remote.worker.machine.sampler import Sampler
from remote.worker.options import WorkerOptions
from remote.worker.runner import Runner
from remote.worker.state import Action, AdmitKeys, Exit, Start, Stop, TellToAttach, WorkerState
from remote.worker.values.service import ValueService

log = logging.getLogger(__name__)

_SWEEP_S = 60.0


def find_gpus(options: WorkerOptions) -> tuple[list[Gpu], list[str]]:
    """Return the GPUs to offer, and remarks for the user."""
    try:
        ctypes.CDLL("libnvidia-ml.so.1")
    except OSError as error:
        found = gpu_inventory.Inventory([], {}, f"The NVIDIA driver's library, NVML, cannot be loaded: {error}")
    else:
        from remote.worker.machine import nvml  # A machine with no driver is spared the 40 ms and 3 MiB of pynvml.

        found = nvml.inventory()
    return gpu_inventory.choose(options, found, os.environ.get("CUDA_VISIBLE_DEVICES"))


class Worker:
    """Serves in `run` until it or its cluster is stopped. It kills any child of this process that it did not start."""

    def __init__(self, access: Access, welcome: m.Welcome, options: WorkerOptions, folder: Path) -> None:
        offered, self.remarks = find_gpus(options)
        self._access = access = access._replace(address=access.address.resolved())
        self._options = options
        self._loop = loop = EventLoop(on_error=lambda error: log.error("unexpected error", exc_info=error))
        self._guard = StateGuard(loop, "worker")
        self._requests = requests = ClientRequests(loop)
        beside_master = welcome.machine == host.machine_id()
        bind_host = welcome.settings.host if beside_master else ""
        secret = tokens.new_secret()
        requests.listener = Listener(loop, requests, secret, welcome.settings.client_timeout_s)
        self._sealed_port = SealedPort(loop, bind_host, options.ports)
        cpu = hardware.usable_cpu() if options.cpu is None else options.cpu
        own_ip = bind_host or (host.outward_address() if beside_master else host.address_towards(access.address.host))
        self.spec = WorkerSpec(
            id=f"w{tokens.new_id()[:9]}",
            hostname=host.hostname(),
            cpu=cpu,
            memory=options.memory or hardware.usable_memory(),
            slots=options.max_jobs or max(256, math.ceil(cpu / UNIT)),
            gpus=tuple(offered),
            pid=os.getpid(),
            ip=options.advertise or own_ip,
            port=requests.listener.bind(bind_host, options.ports),
            key=tokens.public_key(secret),
            machine=host.machine_id(),
            beside_master=beside_master and not options.advertise,
            storage=storage_id(host.hostname(), private_folder(folder)),
            version=VERSION,
            python=host.PYTHON_VERSION,
            origin=options.origin,
            ends_at=options.ends_at,
            idle_timeout_s=options.idle_timeout_s,
            memory_limits=hardware.memory_limits(),
            custom=options.custom,
            sealed_port=self._sealed_port.number,
        )
        requests.state = self._state = WorkerState(self.spec, welcome.settings)
        self._socket_folder = SocketFolder()
        job_context = JobContext(access, options, folder, self._socket_folder.path, bind_host)
        requests.runner = self._runner = Runner(loop, job_context, self._state, self._on_report, requests.on_log)
        on_moved = partial(self._apply, self._state.stop_awaiting_values)
        self._values = ValueService(
            loop, requests.listener, self._sealed_port, self._state, folder, options.value_memory, on_moved
        )
        requests.values, self._runner.on_job_request = self._values.peers, self._on_job_request
        self._counter = UnfetchedCounter(
            self._runner.folders, self._runner.processes, lambda: loop.post(lambda: self._on_load(self._sample))
        )
        requests.files = FileRequests(self._runner, self._counter)
        requests.sampler = self._sampler = Sampler(
            offered, self._runner.sampled_jobs, self._runner.gpu_sharing, self._on_sample
        )
        self._disk = DiskWatch(folder)
        self._sample = WorkerLoad()
        # The master sends no job to a worker that is held up, so a real heartbeat is queued after each backup one.
        self._backup_heartbeat = BackupHeartbeat(self.spec.id, access, lambda: loop.post(self._send_heartbeat, False))
        self._context = new_context()
        self._connection: Connection | None = None
        self._backoff = Backoff()
        self._on_ready: Callable[[], None] | None = None
        self._exit = Exit("was stopped", False)
        self._stopped = threading.Event()
        self._acting = False

    def run(self, on_ready: Callable[[], None], check_template: bool = True) -> None:
        """Serve, and call `on_ready` once the master has registered the worker. Raise `ClusterError` on giving up.

        Without `check_template`, as for an embedded cluster, the worker joins at once and offers no container engine.
        """
        loop = self._loop
        self._on_ready = on_ready
        try:
            linux.adopt_orphans()
            self._disk.check()
            _start_thread("disk", self._disk.run, self._stopped)
            self._on_load(self._sampler.load())
            _start_thread("sampler", self._sampler.run, self._stopped)
            self._counter.start()
            template = self._runner.templates.get(self._runner.templates.default)
            if check_template:
                self._runner.engine.find(lambda remarks: self._on_engine_known(remarks, template))
            else:
                self._connect()
            self._tick()
            _start_thread("backup-heartbeat", self._backup_heartbeat.run, self._stopped)
            loop.every(_SWEEP_S, self._sweep)
            loop.later(min(self._options.keep_s, 5.0), self._sweep_folders)
            loop.run()
        finally:
            self._close()
        self._guard.raise_error()
        if self._exit.failed:
            raise ClusterError(f"the worker {self._exit.why}")
        log.info("the worker %s", self._exit.why)

    def stop(self, why: str = "was stopped") -> None:
        """End the jobs and leave the cluster. This is safe from any thread, and from a signal handler."""
        self._loop.post(self._apply, self._state.leave, why)

    def _on_engine_known(self, remarks: list[str], template: Template) -> None:
        def join() -> None:
            if template.error:
                self._give_up(f"cannot run jobs: {template.error}")
            else:
                self._connect()

        self.remarks += remarks
        self.spec = self._state.spec = replace(self.spec, engine=self._runner.engine.name)
        self._runner.engine.remove_orphans(lambda: template.when_ready(join))

    def _give_up(self, why: str) -> None:
        self._state.leave(why, failed=True)
        self._act()

    def _close(self) -> None:
        self._stopped.set()
        self._counter.stop()
        self._runner.gpu_sharing.close()
        self._runner.processes.clear()
        self._runner.engine.pids.clear()
        self._runner.bundles.close()
        self._runner.packages.close()
        self._runner.templates.close()
        while self._runner.end_strays():
            pass
        self._values.store.close()
        self._sealed_port.close()
        self._socket_folder.close()
        if self._connection:
            self._connection.close(linger_ms=500)
        self._requests.listener.close(linger_ms=500)
        self._context.term()
        self._loop.close()

    def adopt(self, preforked: PreforkedTemplate) -> None:
        """Use `preforked` as the default template. Call this before `run`."""
        self._runner.templates.adopt(preforked)

    # The connection to the master

    def _connect(self) -> None:
        address, settings = self._access.address, self._state.settings
        target = master_target(address, self._access.token, 2 * settings.worker_timeout_s)
        self._connection = Connection(
            self._loop,
            self._context,
            target,
            f"the master at {address}",
            self._on_message,
            self._on_close,
        )
        self._apply(self._state.connected)

    def _on_message(self, message: m.Message) -> None:
        if isinstance(message, m.UnknownClients):
            self._values.peers.free_those_of(message.clients)
        else:
            self._apply(self._state.handle, message)

    def _on_close(self, error: ClusterError) -> None:
        if self._state.phase == "registered":
            log.warning("%s; jobs go on meanwhile", error)
            # A restarted master waits only one worker timeout, so no delay may be longer than a heartbeat's period.
            self._backoff = Backoff(self._state.settings.heartbeat_s)
        self._state.disconnected()
        if self._on_ready or not isinstance(error, TransportError) or error.kind == "denied":
            self._give_up(f"cannot join: {error}")
        else:
            self._loop.later(self._backoff.next_delay_s(), self._connect)

    def _tick(self) -> None:
        self._loop.later(self._state.settings.heartbeat_s, self._tick)
        self._guard.run(self._validate)
        self._runner.tick(self._state.settings.heartbeat_s)
        self._values.tick(self._state.settings.heartbeat_s, self._runner.processes)
        self._on_load(self._sample)
        self._apply(self._state.tick, self._state.settings.heartbeat_s)
        self._send_heartbeat()

    def _send_heartbeat(self, may_skip: bool = True) -> None:
        clients = self._requests.clients()
        self._backup_heartbeat.note_heartbeat(self._state.settings, self._state.load, clients)
        self._apply(self._state.heartbeat, clients, may_skip)

    def _validate(self) -> None:
        """Check the state. An error that was only logged may have left a job half started, and holding its grant."""
        self._state.validate({process.id: process.ended for process in self._runner.processes.values()})
        assert not [process.id for process in self._runner.processes.values() if process.gone]

    def _on_sample(self, load: WorkerLoad) -> None:
        """This runs on the sampler's thread."""
        self._counter.check_change_file_soon()
        self._loop.post(self._on_load, load)

    def _on_load(self, load: WorkerLoad) -> None:
        self._sample, (jobs, size) = load, self._counter.totals
        trouble = load.trouble or self._disk.trouble or self._runner.starts.trouble
        values = self._state.values.totals()
        self._state.sampled(replace(load, trouble=trouble, unfetched_jobs=jobs, unfetched_bytes=size, values=values))

    def _on_job_request(self, launch: m.Launch, request: job_messages.JobMessage | None, fds: list[int]) -> None:
        if isinstance(request, job_messages.ExpectSealed) and len(fds) == 1:
            sealed_requests.expect_for_job(self._sealed_port, socket.socket(fileno=fds[0]))
        else:
            self._values.jobs.handle(launch, request, fds)

    def _on_report(self, report: Report) -> None:
        self._counter.on_report(report.job, report.gone)
        if report.gone and report.ending:
            log.debug("job %s %s", report.job, report.ending.text)
        self._requests.on_report(report)
        self._act()

    def _apply(self, event: Callable[..., None], *args: object) -> None:
        self._guard.run(event, *args)
        self._act()

    def _act(self) -> None:
        if self._acting:  # An action has caused another event. The loop that is already running will take its actions.
            return
        self._acting = True
        try:
            while not self._guard.error and (actions := self._state.take()):
                for action in actions:
                    try:
                        self._carry_out(action)
                    except Exception:  # The other actions must not be lost, and `_validate` finds any harm.
                        log.exception("failed to carry out %s", type(action).__name__)
            self._values.follow_state()
        finally:
            self._acting = False

    def _carry_out(self, action: Action) -> None:
        match action:
            case Start(launch):
                self._runner.start(launch)
            case Stop(attempt, ending):
                self._runner.stop(attempt, ending)
            case TellToAttach(attempt):
                self._runner.tell_to_attach(attempt)
            case AdmitKeys(principals):
                self._requests.admit(principals)
                self._runner.admit(principals)
                if self._on_ready:
                    on_ready, self._on_ready = self._on_ready, None
                    on_ready()
            case Exit():
                self._exit = action
                self._loop.stop()
            case m.Message() if self._connection:
                self._connection.send(action)

    # Housekeeping

    def _sweep(self) -> None:
        self._runner.templates.sweep()
        self._runner.engine.remove_orphans()
        self._runner.end_strays()
        self._runner.bundles.trim(self._runner.blobs_in_use())

    def _sweep_folders(self) -> None:
        keep_s = self._options.keep_s
        self._loop.later(min(max(keep_s / 4, 1.0), TOUCH_PERIOD_S), self._sweep_folders)
        _start_thread("sweep", self._counter.sweep, keep_s)  # A big folder takes too long to remove on the event loop.


def _start_thread(name: str, target: Callable[..., None], *args: object) -> None:
    threading.Thread(target=target, args=args, name=f"xparl-{name}", daemon=True).start()
