"""Bugs to plant in the real code, to show that the simulator finds them. Each gives the violation to expect."""

import math
from unittest import mock

from msgspec.structs import replace

from remote.calls import stream as s
from remote.client.cluster import actor_state
from remote.client.cluster.actor_state import ActorState
from remote.client.io.call_queue import CallQueue
from remote.master import cluster
from remote.master.scheduling.worker_capacity import WorkerCapacity
from remote.master.services.client_service import ClientService
from remote.master.services.worker_service import WorkerService
from remote.master.state import job_lifecycle
from remote.master.state.job_lifecycle import JobLifecycle
from remote.worker.state import WorkerState


def _send_again(calls, error):
    futures, calls.in_doubt = calls.in_doubt, []
    for future in futures:
        calls._add(future, s.pack(s.NEXT, future._seq, str(future.number)), 0)


def _offer_without_custom(worker, wanted, peers_gpus=(), offer=WorkerCapacity.offer):
    grant = offer(worker, wanted, peers_gpus)
    return grant and replace(grant, custom=())


def _waiting_commands_first(job):
    return not (job.state == "queued" and job.spec.command), job.order


BUGS = {
    "returning_worker_keeps_stale_jobs": (
        "granted twice",
        mock.patch.object(WorkerService, "_stale_attempts", lambda *_: []),
    ),
    "stall_counts_against_peers": (
        "healthy actor lost",
        mock.patch.multiple(cluster, LONGEST_STEP_S=math.inf, _LONG_STALL_S=math.inf),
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
