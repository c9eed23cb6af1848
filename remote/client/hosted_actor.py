"""Say which actor this process is, if it is one."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass

from remote.system import host

hosted: tuple[str, int] | None = None
"""In an actor and its forked children: the job's id, and the pid of the actor's own process."""
patterns: list[str] = []
setup: Callable[[], object] | None = None
"""In an actor, the `distributed_files` and `setup` that its creator gave to `connect`. They apply to its own actors."""


@dataclass(frozen=True)
class ActorInfo:
    """Where an actor runs. `gpus` are the GPUs' indices on its host."""

    id: str
    host: str
    ip: str
    gpus: list[int]
    restarts: int


def is_this_process(job: str) -> bool:
    return hosted is not None and hosted == (job, os.getpid())


def own_info() -> ActorInfo:
    env = os.environ
    if "XPARL_JOB_ID" not in env:
        raise RuntimeError("remote.info() needs an actor as its argument, except inside an actor")
    gpus = [int(index) for index in env["XPARL_JOB_GPUS"].split(",") if index]
    return ActorInfo(env["XPARL_JOB_ID"], host.hostname(), env["XPARL_JOB_IP"], gpus, int(env["XPARL_ATTEMPT"]) - 1)
