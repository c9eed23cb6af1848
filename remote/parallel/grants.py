"""Find out whether there was room for an actor, for callers that would rather do without it than wait."""

from __future__ import annotations

import contextlib
from concurrent.futures import TimeoutError as NoAnswer

from remote.client.core import Lease
from remote.exceptions import ClusterError
from remote.protocol import messages as m

_MASTER_S = 10.0
"""How long to wait for the master's answer. A caller that has other actors can go on without it."""


def is_granted(lease: Lease) -> bool:
    """Whether the actor, which this client has just asked for, got its resources at once."""
    driver = lease.driver
    assert driver.creation
    with contextlib.suppress(NoAnswer, ClusterError):  # without a master, no resources can be had
        driver.creation.answered.result(_MASTER_S)
        answer = lease.client.ask(m.GetJobs([driver.job]), _MASTER_S)
        return isinstance(answer, m.JobViews) and any(job.state == "running" for job in answer.jobs)
    return False
