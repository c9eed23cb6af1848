"""How each job of a replay fared."""

from __future__ import annotations

from collections.abc import Sequence

import msgspec

from remote.batch.replay.replayer import ReplayedJob


class JobOutcome(msgspec.Struct):
    """These are the columns of the results, and public. The moments count from the replay's start."""

    job: str | None = None
    state: str = "not submitted"
    wait_s: float | None = None
    run_s: float | None = None
    iterations_per_s: float | None = None
    samples_per_s: float | None = None
    submitted_s: float | None = None
    started_s: float | None = None
    ended_s: float | None = None
    attempts: int | None = None
    preemptions: int | None = None
    host: str | None = None
    gpus: str | None = None
    exit_code: int | None = None
    reason: str | None = None


def outcomes(runs: Sequence[ReplayedJob]) -> list[JobOutcome]:
    """All times are the master's, whose clock may differ. The least delayed submission dates the replay's start."""
    began_at = min((run.view.submitted_at - run.job.submit_s for run in runs if run.view), default=0.0)
    return [_outcome(run, began_at) for run in runs]


def _outcome(run: ReplayedJob, began_at: float) -> JobOutcome:
    job, view = run.job, run.view
    if view is None:
        return JobOutcome()
    submitted_s, started_s, ended_s = (
        None if moment is None else round(moment - began_at, 3)
        for moment in (view.submitted_at, view.first_started_at, view.ended_at)
    )
    outcome = JobOutcome(
        job=view.id,
        state=view.state,
        submitted_s=submitted_s,
        started_s=started_s,
        ended_s=ended_s,
        attempts=view.attempts,
        preemptions=view.preemptions,
        host=view.hostname,
        gpus=" ".join(map(str, view.gpus)),
        exit_code=view.exit_code,
        reason=view.reason,
    )
    if view.ended_at is not None:
        # A preempted job waited again, so its wait is all the time in which it did not run.
        outcome.wait_s = round(max(view.ended_at - view.submitted_at - view.run_s, 0.0), 3)
        outcome.run_s = round(view.run_s, 3)
    # Only a job that succeeded is known to have done its iterations.
    if view.state == "succeeded" and view.run_s and job.iterations is not None:
        outcome.iterations_per_s = _rate(job.iterations, view.run_s)
        outcome.samples_per_s = _rate(job.iterations * job.batch_size, view.run_s) if job.batch_size else None
    return outcome


def _rate(count: int, seconds: float) -> float:
    return float(f"{count / seconds:.5g}")
