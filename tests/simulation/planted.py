"""Bugs to plant in the real code, to show that the simulator finds them. Each gives the violation to expect."""

import math
from unittest import mock

from msgspec.structs import replace

from remote.calls import stream as s
from remote.client.cluster import actor_state
from remote.client.cluster.actor_state import ActorState
from remote.client.cluster.lending_state import LendingState
from remote.client.io.call_queue import CallQueue
from remote.master import cluster
from remote.master.lending.deadlocks import Deadlocks
from remote.master.lending.lending_service import LendingService
from remote.master.lending.loans import Loans
from remote.master.scheduling.worker_capacity import WorkerCapacity
from remote.master.services.client_service import ClientService
from remote.master.services.worker_service import WorkerService
from remote.master.state import job_lifecycle
from remote.master.state.job_lifecycle import JobLifecycle
from remote.master.state.shared_cpus import CpuSharing
from remote.master.worker_manager import WorkerManager
from remote.worker.state import WorkerState


def _send_again(calls, error):
    futures, calls.in_doubt = calls.in_doubt, []
    for future in futures:
        calls._add(future, s.pack(s.NEXT, future._seq, str(future.number)), 0)


def _offer_without_custom(worker, wanted, peers_gpus=(), offer=WorkerCapacity.offer):
    grant = offer(worker, wanted, peers_gpus)
    return grant and replace(grant, custom=())


def _skip_without_counting(state, clients, heartbeat=WorkerState.heartbeat):
    state._skipped = 0
    heartbeat(state, clients)


def _waiting_commands_first(job):
    return not (job.state == "queued" and job.spec.command), job.order


def _all_requests(loans, reporter):
    jobs = loans._jobs.by_client.get(reporter.client.greeting.client, {}).values()
    return [job for job in jobs if job.state == "queued" and reporter.state == "paused"]


def _lend_to_all_requests(loans, user, awaited, lend=Loans.lend):
    requests = [job for reporter in loans._activities.paused for job in _all_requests(loans, reporter)]
    lend(loans, user, [job for job in requests if job.user == user])


def _leave_nothing(sharing, job, freed, leave=CpuSharing.leave):
    leave(sharing, job, 0)


def _give_up_on_any_long_wait(deadlocks):
    for reporter in list(deadlocks._activities.paused):
        for job in deadlocks._loans.awaited_requests(reporter):
            if reporter.report.is_stuck and deadlocks._state.journal.wall - job.submitted_at > 3:
                deadlocks._jobs.refuse(job, "is in a deadlock")


LENDING_BUGS = {
    "lender_does_not_wait_for_its_cpus": (
        "ran without a CPU",
        mock.patch.object(LendingState, "claim", lambda state: state._tell("running")),
    ),
    "turns_overlap": ("ran without a CPU", mock.patch.object(CpuSharing, "spare", lambda *_: 1 << 40)),
    "lenders_cpus_are_freed_under_its_borrower": (
        ("ran without a CPU", "hang"),
        mock.patch.object(CpuSharing, "leave", _leave_nothing),
    ),
    "any_request_borrows": ("borrowed in order to grow", mock.patch.object(Loans, "lend", _lend_to_all_requests)),
    "idle_actors_are_not_asked": ("hang", mock.patch.object(LendingService, "_attach_holders", lambda _: None)),
    "report_is_not_repeated": ("hang", mock.patch.object(LendingState, "attached", lambda _: None)),
    "deadlock_is_not_seen": ("hang", mock.patch.object(WorkerManager, "held_up_by", lambda *_: [])),
    "long_wait_counts_as_deadlock": (
        "false deadlock",
        mock.patch.object(Deadlocks, "check", _give_up_on_any_long_wait),
    ),
}

BUGS = {
    "returning_worker_keeps_stale_jobs": (
        "granted twice",
        mock.patch.object(WorkerService, "_stale_attempts", lambda *_: []),
    ),
    "stall_counts_against_peers": (
        "healthy actor lost",
        mock.patch.multiple(cluster, LONGEST_STEP_S=math.inf, _LONG_STALL_S=math.inf),
    ),
    "worker_skips_every_heartbeat": (
        "healthy actor lost",
        mock.patch.object(WorkerState, "heartbeat", _skip_without_counting),
    ),
    "worker_obeys_a_repeated_launch": (
        "attempt started twice",
        mock.patch.object(WorkerState, "report_of", lambda *_: None),
    ),
    "unstored_grant_is_launched": (
        "healthy actor lost",
        mock.patch.object(JobLifecycle, "fail_just_started", lambda *_: set()),
    ),
    "waiting_jobs_are_recovered_first": (
        "started too early",
        mock.patch.object(job_lifecycle, "_order_of_recovery", _waiting_commands_first),
    ),
    "custom_resources_are_not_booked": (
        "granted twice",
        mock.patch.object(WorkerCapacity, "offer", _offer_without_custom),
    ),
    "replacement_does_not_wait": (
        "name held twice",
        mock.patch.multiple(JobLifecycle, namesakes=lambda _, job: [job], validate=lambda _: None),
    ),
    "commands_are_not_synced": ("leak", mock.patch.object(cluster.Cluster, "must_sync", False)),
    "kill_is_never_sent": ("leak", mock.patch.object(JobLifecycle, "_send_kill", lambda *_: None)),
    "dead_client_is_never_dropped": ("leak", mock.patch.object(ClientService, "expire", lambda *_: None)),
    "client_does_not_wait_for_last_replies": ("needless error", mock.patch.object(actor_state, "_DRAINING_S", {})),
    "client_does_not_follow_after_a_break": ("hang", mock.patch.object(ActorState, "attached", ActorState.submit)),
    "client_forgets_unsent_calls": (
        "wait with no reason",
        mock.patch.object(ActorState, "call_queued", ActorState.follow),
    ),
    "client_keeps_calls_that_it_has_failed": (
        "two outcomes",
        mock.patch.object(CallQueue, "fail_sent", lambda calls, error: calls._fail(calls.in_doubt, error)),
    ),
    "client_sends_a_call_again": ("call ran twice", mock.patch.object(CallQueue, "fail_sent", _send_again)),
}
