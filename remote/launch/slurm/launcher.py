"""The daemon behind `xparl launch slurm`: it joins the decisions in `fleet` to Slurm and to the master."""

from __future__ import annotations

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
from remote.launch.slurm.autoscaler import ANY_SHAPE, ENDINGS, START_S, TRIES, Autoscaler, TrackedAllocation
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

_TURN_S = 1.0
_EAGER_TURN_S = 0.2
"""While the user waits."""
_ASK_S = 5.0
_ABSENCE_S = 600.0
"""How long allocations are held for a master that has crashed or is out of reach."""
_IDLE_S = 300.0


class SlurmLauncher:
    """Serves in `run` until it or its cluster is stopped, or it has nothing left to look after."""

    def __init__(self, config: LauncherConfig, access: find_master.Access, welcome: m.Welcome) -> None:
        self._config, self._access, self._welcome = config, access, welcome
        self._id = tokens.new_id()
        self._folder = LaunchFolder(self._id)
        self._arguments = list(map(os.fsdecode, config.arguments))
        self._idle_s = config.ticket.options.idle_timeout_s or _IDLE_S
        self._autoscaler = Autoscaler(config.most, self._idle_s)
        self._loop, self._context = EventLoop(), new_context()
        self._session: Session | None = None
        self._connection: Connection | None = None
        self._backoff = Backoff()
        self._epoch = 0
        self._offered = ANY_SHAPE
        self._heard_at = time.monotonic()
        self._stopping = self._cluster_stopped = self._submitted = False
        self._news: list[str] | None = []
        """What the user, who still waits, is going to be told."""
        self._failed_workers = 0

    def run(self, record: daemon_records.Daemon, on_ready: Callable[[StartOutcome], object]) -> None:
        try:
            self._folder.open(record)
            self._submit_first()
            deadline = time.monotonic() + self._config.wait_s
            self._turn()
            while self._autoscaler.coming and time.monotonic() < deadline and self._pause(_EAGER_TURN_S):
                self._turn()
            on_ready(self._first_outcome())
            while (self._autoscaler.members or self._autoscaler.grows) and self._pause(_TURN_S):
                self._turn()
        finally:
            self._close()

    def stop(self) -> None:
        """Safe from a signal handler."""
        self._stopping = True
        self._loop.post(lambda: None)

    def _pause(self, seconds: float) -> bool:
        """Gives whether to go on. While the master is away, the backoff decides how long the pause is."""
        end = time.monotonic() + (seconds if self._session else self._backoff.next_delay_s())
        while not self._stopping and (left_s := end - time.monotonic()) > 0:
            self._loop.step(left_s)
        return not self._stopping

    def _tell(self, text: str) -> None:
        log.info("%s", text)
        if self._news is not None:
            self._news.append(text)

    # Slurm

    def _submit_first(self) -> None:
        config, worker_access = self._config, self._worker_access()
        ticket = replace(
            config.ticket, address=str(worker_access.address()), token=worker_access.grant(self._token_name)
        )

        def script(name: str, idle_s: float) -> Path:
            return self._folder.script(name, replace(ticket, options=replace(ticket.options, idle_timeout_s=idle_s)))

        first = script("first", 0.0 if config.most else ticket.options.idle_timeout_s)
        self._added_script = script("added", self._idle_s)
        # Where Slurm cannot be reached this fails, and leaves no doubt that nothing was submitted.
        jobs = self._folder.jobs
        jobs.standings()
        if not config.workers:
            # Bad arguments must show now. `--test-only` would also refuse a job that only has to wait for a node.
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
        news, self._news = self._news or [], None
        if self._stopping:
            raise ClusterError("the launch was stopped")
        if self._failed_workers and not self._autoscaler.members:
            raise ClusterError("\n".join(["no worker has started.", *news]))
        for member in self._autoscaler.coming:
            state, reason = member.standing
            standing = state.lower() + (f" ({reason})" if reason else "")
            news.append(f"Slurm job {member.job} is {standing}; its worker joins later.")
        return StartOutcome(remarks=news, failed_workers=self._failed_workers)

    def _turn(self) -> None:
        demand = self._ask_master()
        try:
            if self._autoscaler.take_look(time.monotonic()):
                for member in self._autoscaler.saw_queue(self._folder.jobs.standings(), time.monotonic()):
                    self._on_end(member)
            if demand is not None and self._news is None:
                self._carry_out(demand)
        except ClusterError as error:
            log.warning("%s", error)
            self._autoscaler.rejected(time.monotonic())

    def _carry_out(self, demand: int) -> None:
        plan = self._autoscaler.plan(demand, time.monotonic())
        if plan.unwanted:
            self._folder.jobs.cancel(plan.unwanted, only_pending=True)
        if plan.stuck:
            log.warning("no worker in %s from Slurm job(s) %s", format_duration(START_S), ", ".join(plan.stuck))
            self._folder.jobs.cancel(plan.stuck)
        for _ in range(plan.submit):
            if not self._stopping:
                self._submit(self._added_script, added=True)

    def _on_end(self, member: TrackedAllocation) -> None:
        outcome, last_words = self._folder.take_log(member.job)
        state = member.standing.state
        what = f"Slurm job {member.job} {ENDINGS[state]}"
        if member.dismissed:
            self._tell(f"{what}: no request waits for it any more.")
        elif member.joined or (outcome and outcome.worker):
            by_itself = state in ("COMPLETED", "FAILED")
            self._tell(f"{what}. Its last words: {last_words}" if by_itself and last_words else f"{what}.")
        else:
            why = outcome.error if outcome else last_words
            if why is None and state == "FAILED":
                why = f"it wrote no log. The nodes must share {locations.root()} with this machine"
            self._tell(f"{what} before its worker joined" + (f": {why}" if why else "."))
            self._failed_workers += 1
            grew = self._autoscaler.grows
            self._autoscaler.failed_to_start(time.monotonic())
            if grew and not self._autoscaler.grows:
                self._tell(f"Workers failed to start {TRIES} times in a row, so no more are added.")

    # The master

    @property
    def _token_name(self) -> str:
        return f"slurm-{self._id}"

    def _master(self) -> Session:
        self._session = self._session or Session.with_master(self._access.address, self._access.token, _ASK_S)
        return self._session

    def _worker_access(self) -> WorkerAccess:
        return WorkerAccess(self._access, self._welcome, self._master())

    def _ask_master(self) -> int | None:
        """Gives the demand, or None while the master is away."""
        try:
            self._listen()
            workers = self._master().ask(m.GetWorkers(), m.Workers).workers
            for job, worker in self._autoscaler.saw_workers(workers, time.monotonic(), time.time()).items():
                offer = f"{describe_offer(worker)} of {worker.hostname}"
                self._tell(f"Slurm job {job} joined: worker {worker.id} offers {offer}.")
            shape, count = self._autoscaler.launchable(time.time())
            if (timeless := replace(shape, ends_at=None)) != self._offered:  # the master would count both for a while
                self._master().ask(m.Launchable(self._offered, 0), m.Demand)
                self._offered = timeless
            demand = self._master().ask(m.Launchable(shape, count), m.Demand).workers
        except ClusterError as error:
            if self._session:
                self._session.close()
            self._session = None
            if time.monotonic() - self._heard_at > _ABSENCE_S:
                log.error("giving up after %s: %s", format_duration(_ABSENCE_S), error)
                self._stopping = True
            return None
        self._heard_at = time.monotonic()
        self._backoff.reset()
        return demand

    def _listen(self) -> None:
        """Only a client is told that the cluster is being stopped, which silence cannot tell from a crash."""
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
                    self._worker_access().withdraw(self._token_name)
            for connection in (self._session, self._connection):
                if connection:
                    connection.close()
            self._loop.close()
            self._context.term()
