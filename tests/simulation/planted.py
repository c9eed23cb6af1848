"""Bugs to plant in the real code, to show that the simulator finds them. Each gives the violation to expect."""

import math
from unittest import mock

from remote.master import cluster
from remote.master.services.client_service import ClientService
from remote.master.services.worker_service import WorkerService
from remote.master.state import job_lifecycle
from remote.master.state.job_lifecycle import JobLifecycle
from remote.worker.state import WorkerState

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
        mock.patch.object(job_lifecycle, "_order_of_recovery", lambda job: (job.state != "queued", job.order)),
    ),
    "commands_are_not_synced": ("leak", mock.patch.object(cluster.Cluster, "must_sync", False)),
    "kill_is_never_sent": ("hang", mock.patch.object(JobLifecycle, "_send_kill", lambda *_: None)),
    "dead_client_is_never_dropped": ("leak", mock.patch.object(ClientService, "expire", lambda *_: None)),
}
