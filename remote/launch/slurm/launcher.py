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

    def __init__(self, order: LauncherConfig, access: find_master.Access, welcome: m.Welcome) -> None:
        self._order, self._access, self._welcome = order, access, welcome
        self._id = tokens.new_id()
        self._berth = LaunchFolder(self._id)
        self._arguments = list(map(os.fsdecode, order.arguments))
        self._idle_s = order.ticket.options.idle_timeout_s or _IDLE_S
        self._fleet = Autoscaler(order.most, self._idle_s)
        self._reactor, self._context = EventLoop(), new_context()
        self._session: Session | None = None
        self._line: Connection | None = None
        self._backoff = Backoff()
        self._epoch = 0
        self._offered = ANY_SHAPE
        self._heard_at = time.monotonic()
        self._stopping = self._cluster_stopped = self._submitted = False
        self._news: list[str] | None = []
        """What the user, who still waits, is going to be told."""
        self._failures = 0

    def run(self, record: daemon_records.Daemon, on_ready: Callable[[StartOutcome], object]) -> None:
        try:
            self._berth.open(record)
            self._submit_first()
            deadline = time.monotonic() + self._order.wait_s
            self._turn()
            while self._fleet.coming and time.monotonic() < deadline and self._pause(_EAGER_TURN_S):
                self._turn()
            on_ready(self._first_outcome())
            while (self._fleet.members or self._fleet.grows) and self._pause(_TURN_S):
                self._turn()
        finally:
            self._close()

    def stop(self) -> None:
        """Safe from a signal handler."""
        self._stopping = True
        self._reactor.post(lambda: None)

    def _pause(self, seconds: float) -> bool:
        """Gives whether to go on. While the master is away, the backoff decides how long the pause is."""
        end = time.monotonic() + (seconds if self._session else self._backoff.next_delay_s())
        while not self._stopping and (left_s := end - time.monotonic()) > 0:
            self._reactor.step(left_s)
        return not self._stopping

    def _tell(self, text: str) -> None:
        log.info("%s", text)
        if self._news is not None:
            self._news.append(text)

    # Slurm

    def _submit_first(self) -> None:
        order, admission = self._order, self._admission()
        ticket = replace(order.ticket, address=str(admission.address()), token=admission.grant(self._token_name))

        def script(name: str, idle_s: float) -> Path:
            return self._berth.script(name, replace(ticket, options=replace(ticket.options, idle_timeout_s=idle_s)))

        first = script("first", 0.0 if order.most else ticket.options.idle_timeout_s)
        self._added_script = script("added", self._idle_s)
        # Where Slurm cannot be reached this fails, and leaves no doubt that nothing was submitted.
        jobs = self._berth.jobs
        jobs.standings()
        if not order.workers:
            # Bad arguments must show now. `--test-only` would also refuse a job that only has to wait for a node.
            self._submitted = True
            jobs.cancel([jobs.submit(first, self._arguments, order.cwd, held=True)])
        for _ in range(order.workers):
            if not self._stopping:
                self._submit(first, added=False)

    def _submit(self, script: Path, added: bool) -> None:
        self._submitted = True
        job = self._berth.jobs.submit(script, self._arguments, self._order.cwd)
        self._fleet.submitted(job, added, time.monotonic())
        log.info("submitted Slurm job %s", job)

    def _first_outcome(self) -> StartOutcome:
        news, self._news = self._news or [], None
        if self._stopping:
            raise ClusterError("the launch was stopped")
        if self._failures and not self._fleet.members:
            raise ClusterError("\n".join(["no worker has started.", *news]))
        for member in self._fleet.coming:
            state, reason = member.standing
            standing = state.lower() + (f" ({reason})" if reason else "")
            news.append(f"Slurm job {member.job} is {standing}; its worker joins later.")
        return StartOutcome(remarks=news, failures=self._failures)

    def _turn(self) -> None:
        demand = self._ask_master()
        try:
            if self._fleet.take_look(time.monotonic()):
                for member in self._fleet.saw_queue(self._berth.jobs.standings(), time.monotonic()):
                    self._on_end(member)
            if demand is not None and self._news is None:
                self._carry_out(demand)
        except ClusterError as error:
            log.warning("%s", error)
            self._fleet.rejected(time.monotonic())

    def _carry_out(self, demand: int) -> None:
        plan = self._fleet.plan(demand, time.monotonic())
        if plan.unwanted:
            self._berth.jobs.cancel(plan.unwanted, only_pending=True)
        if plan.stuck:
            log.warning("no worker in %s from Slurm job(s) %s", format_duration(START_S), ", ".join(plan.stuck))
            self._berth.jobs.cancel(plan.stuck)
        for _ in range(plan.submit):
            if not self._stopping:
                self._submit(self._added_script, added=True)

    def _on_end(self, member: TrackedAllocation) -> None:
        outcome, last_words = self._berth.take_log(member.job)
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
            self._failures += 1
            grew = self._fleet.grows
            self._fleet.failed_to_start(time.monotonic())
            if grew and not self._fleet.grows:
                self._tell(f"Workers failed to start {TRIES} times in a row, so no more are added.")

    # The master

    @property
    def _token_name(self) -> str:
        return f"slurm-{self._id}"

    def _master(self) -> Session:
        self._session = self._session or Session.with_master(self._access.address, self._access.token, _ASK_S)
        return self._session

    def _admission(self) -> WorkerAccess:
        return WorkerAccess(self._access, self._welcome, self._master())

    def _ask_master(self) -> int | None:
        """Gives the demand, or None while the master is away."""
        try:
            self._listen()
            workers = self._master().ask(m.GetWorkers(), m.Workers).workers
            for job, worker in self._fleet.saw_workers(workers, time.monotonic(), time.time()).items():
                offer = f"{describe_offer(worker)} of {worker.hostname}"
                self._tell(f"Slurm job {job} joined: worker {worker.id} offers {offer}.")
            shape, count = self._fleet.launchable(time.time())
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
        if self._line is None or self._line.closed:
            target = master_target(self._access.address.resolved(), self._access.token)
            self._line = Connection(
                self._reactor, self._context, target, "the master", self._on_message, lambda _: None
            )
            self._epoch += 1
            self._line.send(m.Attach(self._id, self._epoch, host.hostname(), os.getpid(), "xparl launch slurm"))

    def _on_message(self, message: m.Message) -> None:
        if isinstance(message, m.Closing) or (isinstance(message, m.Refused) and message.fatal):
            log.info("%s", message.text if isinstance(message, m.Refused) else "the cluster was stopped")
            self._stopping = self._cluster_stopped = True

    def _close(self) -> None:
        try:
            if self._submitted:
                self._berth.close()
            else:
                self._berth.remove()
        finally:
            self._reactor.step(0)
            if not self._cluster_stopped:
                with contextlib.suppress(ClusterError):
                    self._admission().withdraw(self._token_name)
            for connection in (self._session, self._line):
                if connection:
                    connection.close()
            self._reactor.close()
            self._context.term()
