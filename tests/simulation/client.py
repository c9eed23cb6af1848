"""A client that speaks the real protocol: it asks for jobs, cancels some, and says everything anew after a break."""

import math
from dataclasses import dataclass

from remote.protocol import messages as m
from remote.protocol.records import Group, Interface, JobSpec
from remote.resources import GIB, UNIT, Resources
from tests.simulation.network import Dialler, Violation

_SHAPES = [
    Resources(),
    Resources(cpu=UNIT),
    Resources(cpu=UNIT // 2, memory=3 * GIB),
    Resources(cpu=2 * UNIT),
    Resources(gpu=UNIT),
    Resources(gpu=UNIT, cpu=UNIT),
    Resources(gpu=2 * UNIT),
    Resources(gpu=UNIT * 4 // 10),
    Resources(gpu_memory=6 * GIB),
    Resources(gpu=UNIT, priority="high"),
    Resources(gpu=UNIT, gpu_memory=11 * GIB, priority="high"),
    Resources(cpu=UNIT, priority="low"),
    Resources(gpu_memory=6 * GIB, priority="low"),
    Resources(gpu=2 * UNIT, priority="low"),
    Resources(gpu=UNIT * 3 // 10, priority="high"),
]
"""Each fits the first machine."""


@dataclass(eq=False)
class Wish:
    client: "Client"
    spec: JobSpec
    life_s: float
    group: list["Wish"]
    answered: bool = False
    unwanted: bool = False
    over: bool = False


class Client(Dialler):
    def __init__(self, world, name):
        super().__init__(world)
        self.id = name
        self.wishes = []
        self.attached = False
        self._epoch = 0

    def on_open(self):
        self._epoch += 1
        self.send(m.Attach(self.id, self._epoch))

    def on_close(self, end):
        super().on_close(end)
        self.attached = False

    def on_message(self, end, ref, message):
        match message:
            case m.Welcome():
                self.attached = True
                for wish in self.wishes:
                    if not wish.over:
                        self.send(m.Follow(wish.spec.id) if wish.answered else m.Submit(wish.spec))
                    if wish.unwanted:
                        self.send(m.Cancel(wish.spec.id))
            case m.Declined():
                self._on_end(self.world.jobs[message.job], "failed")
            case m.JobUpdate():
                wish = self.world.jobs[message.job]
                wish.answered = True
                if message.state == "cancelled" and not (wish.unwanted or self.troubled):
                    raise Violation(f"healthy actor lost: {message.job} {message.ending.text}")
                if message.state not in ("queued", "running"):
                    self._on_end(wish, message.state)

    def ask(self):
        random, jobs = self.clock.random, self.world.jobs
        size, shape, per_worker = random.choice([1, 1, 1, 1, 2, 3]), random.choice(_SHAPES), random.choice([0, 1, 2])
        detached = random.random() < 0.1
        timeout_s = random.choice([0.5, 3.0] if detached or size > 1 else [0.5, 3.0, math.inf, math.inf])
        life_s = random.choice([0.3, 2.0] if detached else [0.3, 0.3, 2.0, math.inf])
        group, group_id = [], f"g{len(jobs)}"
        for rank in range(size):
            spec = JobSpec(
                f"j{len(jobs)}",
                "Actor",
                shape,
                Interface(max_restarts=random.choice([0, 0, 2])),
                name=random.choice([None, None, None, "a", "b"]),
                detached=detached,
                group=Group(group_id, size, rank, per_worker) if size > 1 else None,
                start_timeout_s=timeout_s,
                waits_if_unfit=random.random() < 0.5,
            )
            jobs[spec.id] = wish = Wish(self, spec, life_s, group)
            group.append(wish)
            self.wishes.append(wish)
            if self.attached:
                self.send(m.Submit(spec))

    def cancel(self, wish):
        for member in wish.group:
            if not member.unwanted:
                member.unwanted = True
                if self.attached:
                    self.send(m.Cancel(member.spec.id))

    def depart(self):
        self.troubled = True
        self.send(m.Detach())
        self.die()

    def _on_end(self, wish, state):
        wish.over = True
        if state != "succeeded" and len(wish.group) > 1:
            self.cancel(wish)
