"""Let a job tell its worker how fast it is going, for the sharing of GPUs."""

from __future__ import annotations

import math

from remote.job_protocol.startup import xparl_steps


def report_progress(n: float = 1) -> None:
    """Say that this job has done `n` more units of work, such as steps or samples.

    The worker reads a `priority="high"` job's speed from this, and holds back the low jobs on its GPU accordingly.
    Anywhere else it does nothing.
    """
    if not 0 <= n < math.inf:
        raise ValueError(f"n must be a finite number, zero or more, not {n!r}")
    if n:
        xparl_steps.count(xparl_steps.REPORTED, float(n))
