"""Between the master and the processes that wait for work, or that share CPUs because of a loan."""

from typing import Annotated, Literal

import msgspec

from remote.protocol import limits
from remote.protocol.messages.common import Message
from remote.protocol.records import Id
from remote.resources import Amount

ActivityState = Literal["running", "asleep", "paused", "claiming"]
"""A paused process is idle or blocked, and runs again only after it has claimed its CPUs and got a `Resume`.

A process that is asleep uses no CPU, but waits for something that xparl cannot see, and so may wake at any time.
"""
ReportingLevel = Literal["off", "asked", "shared"]
"""With "off" a process pauses only while it is blocked on a queued job. With "asked" it also pauses during a long wait
of any kind, and with "shared" it pauses whenever it can, since another job may be waiting for its CPUs.
"""


class ProcessActivity(Message):
    """What a client's process does. `number` rises with each report, and a claim is answered by `Resume`."""

    number: Amount
    state: ActivityState
    awaits: Annotated[list[Id], msgspec.Meta(max_length=limits.JOBS_PER_MESSAGE)] = []
    """The jobs that a paused process is blocked on. An idle actor has none."""
    is_stuck: bool = False
    """Nothing but a call to the process, or an answer from one of those jobs, can make it go on."""
    is_actor: bool = False
    """The process is an actor's own, and not one that the actor has started."""


class ReportActivity(Message):
    level: ReportingLevel


class Resume(Message):
    """The process has the CPUs that it claimed in the report with this number."""

    number: Amount


class AttachActor(Message):
    """The worker tells this actor to attach as a client, so that the master can ask for its `ProcessActivity`."""

    job: Id
    attempt: Amount
