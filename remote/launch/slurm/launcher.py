"""The daemon behind `xparl launch slurm`. It polls Slurm and the master, and does what the autoscaler decides."""

import contextlib
import logging
import os
import time
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from remote.access import find_master
from remote.credentials import tokens
from remote.exceptions import ClusterError
from remote.home import daemon_records, locations
from remote.launch.daemons.config import LauncherConfig, StartOutcome, describe_offer
from remote.launch.slurm import autoscaler
from remote.launch.slurm.launch_folder import LaunchFolder
from remote.launch.worker_access import WorkerAccess
from remote.protocol import messages as m
from remote.resources import format_duration
from remote.system import host
from remote.transport.backoff import Backoff
from remote.transport.connection import Connection
from remote.transport.event_loop import EventLoop
from remote.transport.session import Session, master_target
from remote.transport.sockets import new_context

log = logging.getLogger(__name__)

_STEP_S = 1.0
_FIRST_STEP_S = 0.2
"""The time between steps while the user waits for the first workers."""
_ASK_TIMEOUT_S = 5.0
_MASTER_TIMEOUT_S = 600.0
"""How long allocations are held for a master that has crashed or is out of reach."""
_IDLE_S = 300.0


class SlurmLauncher:
    """`run` returns when the launcher or its cluster is stopped, or when no allocation is left or may be added."""

    def __init__(self, config: LauncherConfig, access: find_master.Access, welcome: m.Welcome) -> None:
        self._config, self._access, self._welcome = config, access, welcome
        self._id = tokens.new_id()
        self._folder = LaunchFolder(self._id)
        self._token_name = f"slurm-{self._id}"
        self._arguments = list(map(os.fsdecode, config.sbatch_arguments))
        self._idle_s = config.ticket.options.idle_timeout_s or _IDLE_S
        self._autoscaler = autoscaler.Autoscaler(config.max_workers, self._idle_s, config.ticket.options.custom)
        self._loop, self._context = EventLoop(), new_context()
        self._session: Session | None = None
        self._connection: Connection | None = None
        self._backoff = Backoff()
        self._epoch = 0
        self._offered = autoscaler.ANY_SHAPE
        self._heard_at = time.monotonic()
        self._stopping = self._cluster_stopped = self._submitted = False
        self._remarks: list[str] | None = []
        """What the waiting `xparl launch slurm` will print. None once that command has been answered."""
        self._failed_workers = 0

    def run(self, record: daemon_records.Daemon, on_ready: Callable[[StartOutcome], object]) -> None:
        try:
            self._folder.open(record)
            self._submit_first()
            deadline = time.monotonic() + self._config.wait_s
            self._step()
            while self._autoscaler.coming and time.monotonic() < deadline and self._pause(_FIRST_STEP_S):
                self._step()
            on_ready(self._first_outcome())
            while (self._autoscaler.allocations or self._autoscaler.grows) and self._pause(_STEP_S):
                self._step()
        finally:
            self._close()

    def stop(self) -> None:
        """A signal handler may call this."""
        self._stopping = True
        self._loop.post(lambda: None)

    def _pause(self, seconds: float) -> bool:
        """Wait, and return whether to go on. While the master is away, the backoff decides how long to wait."""
        end = time.monotonic() + (seconds if self._session else self._backoff.next_delay_s())
        while not self._stopping and (left_s := end - time.monotonic()) > 0:
            self._loop.step(left_s)
        return not self._stopping

    def _report(self, text: str) -> None:
        log.info("%s", text)
        if self._remarks is not None:
            self._remarks.append(text)

    # Slurm

    def _submit_first(self) -> None:
        config, jobs, access = self._config, self._folder.jobs, self._worker_access()
        ticket = replace(config.ticket, address=str(access.address()), token=access.new_token(self._token_name))

        def write_script(name: str, idle_s: float) -> Path:
            options = replace(ticket.options, idle_timeout_s=idle_s)
            return self._folder.write_script(name, replace(ticket, options=options))

        first = write_script("first", 0.0 if config.max_workers else ticket.options.idle_timeout_s)
        self._added_script = write_script("added", self._idle_s)
        jobs.states()  # If Slurm cannot be reached, this fails while it is still certain that nothing was submitted.
        if not config.workers:
            # A held job reveals bad arguments now. `--test-only` would also refuse a job that must wait for a node.
            self._submitted = True
            jobs.cancel([jobs.submit(first, self._arguments, config.cwd, held=True)])
        for _ in range(config.workers):
            if not self._stopping:
                self._submit(first, added=False)

    def _submit(self, script: Path, added: bool) -> None:
        self._submitted = True
        job = self._folder.jobs.submit(script, self._arguments, self._config.cwd)
        self._autoscaler.submitted(job, added, time.monotonic())
        log.info("submitted Slurm job %s", job)

    def _first_outcome(self) -> StartOutcome:
        remarks, self._remarks = self._remarks or [], None
        if self._stopping:
            raise ClusterError("the launch was stopped")
        if self._failed_workers and not self._autoscaler.allocations:
            raise ClusterError("\n".join(["no worker has started.", *remarks]))
        for tracked in self._autoscaler.coming:
            state, reason = tracked.status
            status = state.lower() + (f" ({reason})" if reason else "")
            remarks.append(f"Slurm job {tracked.job} is {status}; its worker joins later.")
        return StartOutcome(remarks=remarks, failed_workers=self._failed_workers)

    def _step(self) -> None:
        demand = self._ask_master()
        try:
            if self._autoscaler.should_poll(time.monotonic()):
                for tracked in self._autoscaler.saw_queue(self._folder.jobs.states(), time.monotonic()):
                    self._on_end(tracked)
            if demand is not None and self._remarks is None:
                self._carry_out(demand)
        except ClusterError as error:
            log.warning("%s", error)
            self._autoscaler.rejected(time.monotonic())

    def _carry_out(self, demand: int) -> None:
        plan = self._autoscaler.plan(demand, time.monotonic())
        if plan.unwanted:
            self._folder.jobs.cancel(plan.unwanted, only_pending=True)
        if plan.stuck:
            waited = format_duration(autoscaler.START_TIMEOUT_S)
            log.warning("no worker in %s from Slurm job(s) %s", waited, ", ".join(plan.stuck))
            self._folder.jobs.cancel(plan.stuck)
        for _ in range(plan.submit):
            if not self._stopping:
                self._submit(self._added_script, added=True)

    def _on_end(self, tracked: autoscaler.TrackedAllocation) -> None:
        outcome, last_line = self._folder.take_log(tracked.job)
        state = tracked.status.state
        what = f"Slurm job {tracked.job} {autoscaler.ENDINGS[state]}"
        if tracked.dismissed:
            self._report(f"{what}: no request waits for it any more.")
        elif tracked.joined or (outcome and outcome.worker):
            by_itself = state in ("COMPLETED", "FAILED")
            self._report(f"{what}. Its last output: {last_line}" if by_itself and last_line else f"{what}.")
        else:
            why = outcome.error if outcome else last_line
            if why is None and state == "FAILED":
                why = f"it wrote no log. The nodes must share {locations.root()} with this machine"
            self._report(f"{what} before its worker joined" + (f": {why}" if why else "."))
            self._failed_workers += 1
            grew = self._autoscaler.grows
            self._autoscaler.failed_to_start(time.monotonic())
            if grew and not self._autoscaler.grows:
                self._report(f"Workers failed to start {autoscaler.TRIES} times in a row, so no more are added.")

    # The master

    def _master(self) -> Session:
        self._session = self._session or Session.with_master(self._access.address, self._access.token, _ASK_TIMEOUT_S)
        return self._session

    def _worker_access(self) -> WorkerAccess:
        return WorkerAccess(self._access, self._welcome, self._master())

    def _ask_master(self) -> int | None:
        """Return how many more workers the waiting requests would use, or None while the master is away."""
        try:
            self._attach()
            workers = self._master().ask(m.GetWorkers(), m.Workers).workers
            for job, worker in self._autoscaler.saw_workers(workers, time.monotonic(), time.time()).items():
                offer = f"{describe_offer(worker.cpu, worker.gpus, worker.custom)} of {worker.hostname}"
                self._report(f"Slurm job {job} joined: worker {worker.id} offers {offer}.")
            shape, count = self._autoscaler.launchable(time.time())
            timeless = replace(shape, ends_at=None)
            if timeless != self._offered:  # Withdraw the old shape, or the master would count both for a while.
                self._master().ask(m.Launchable(self._offered, 0), m.Demand)
                self._offered = timeless
            demand = self._master().ask(m.Launchable(shape, count), m.Demand).workers
        except ClusterError as error:
            if self._session:
                self._session.close()
            self._session = None
            if time.monotonic() - self._heard_at > _MASTER_TIMEOUT_S:
                log.error("giving up after %s: %s", format_duration(_MASTER_TIMEOUT_S), error)
                self._stopping = True
            return None
        self._heard_at = time.monotonic()
        self._backoff.reset()
        return demand

    def _attach(self) -> None:
        """Attach as a client, since only clients are told of a cluster's stop. Otherwise it looks like a crash."""
        if self._connection is None or self._connection.closed:
            target = master_target(self._access.address.resolved(), self._access.token)
            self._connection = Connection(
                self._loop, self._context, target, "the master", self._on_message, lambda _: None
            )
            self._epoch += 1
            self._connection.send(m.Attach(self._id, self._epoch, host.hostname(), os.getpid(), "xparl launch slurm"))

    def _on_message(self, message: m.Message) -> None:
        if isinstance(message, m.Closing) or (isinstance(message, m.Refused) and message.fatal):
            log.info("%s", message.text if isinstance(message, m.Refused) else "the cluster was stopped")
            self._stopping = self._cluster_stopped = True

    def _close(self) -> None:
        try:
            if self._submitted:
                self._folder.close()
            else:
                self._folder.remove()
        finally:
            self._loop.step(0)
            if not self._cluster_stopped:
                with contextlib.suppress(ClusterError):
                    self._worker_access().revoke_token(self._token_name)
            for connection in (self._session, self._connection):
                if connection:
                    connection.close()
            self._loop.close()
            self._context.term()
