"""Hands in commands as `xparl submit` does, and remembers which were acknowledged: those must never be forgotten."""

import itertools

from remote.protocol import messages as m
from remote.protocol.records import Command, JobSpec
from remote.resources import UNIT, Resources
from tests.simulation.client import Wish
from tests.simulation.network import Dialler

_SHAPES = [
    Resources(cpu=UNIT),
    Resources(cpu=2 * UNIT),
    Resources(gpu=UNIT),
    Resources(gpu=UNIT, cpu=UNIT, priority="low"),
    Resources(custom=(("licence", UNIT),)),
    Resources(cpu=UNIT // 2, custom=(("fpga", UNIT // 2), ("licence", 2 * UNIT))),
    Resources(custom=(("licence", UNIT),), priority="low"),
]


class Submitter(Dialler):
    def __init__(self, world):
        super().__init__(world)
        self.id = "submitter"
        self.accepted = []
        self._unanswered = {}
        self._refs = itertools.count(1)
        self._open = False

    def on_open(self):
        self._open = True
        for ref, message in self._unanswered.items():
            self.send(message, ref)

    def on_close(self, end):
        super().on_close(end)
        self._open = False

    def on_message(self, end, ref, message):
        if (asked := self._unanswered.pop(ref, None)) and isinstance(message, m.Queued):
            self.accepted += [task.id for task in asked.tasks]

    def ask(self):
        random, jobs = self.clock.random, self.world.jobs
        after = random.sample(self.accepted, min(len(self.accepted), random.choice([0, 0, 1, 2])))
        command = Command(time_limit_s=random.choice([0, 2]), retries=random.choice([0, 1]), after=tuple(after))
        spec = JobSpec("template", "sweep", random.choice(_SHAPES), cwd=random.choice([b"", b"/home"]), command=command)
        tasks = [m.Task(f"j{len(jobs) + n}", (b"true",)) for n in range(random.randint(1, 3))]
        jobs.update({task.id: Wish(self, spec, random.choice([0.3, 2.0])) for task in tasks})
        self.hand_in(m.SubmitCommands(spec, tasks, random.choice(["", "ann"])))

    def hand_in(self, message):
        ref = next(self._refs)
        self._unanswered[ref] = message
        if self._open:
            self.send(message, ref)

    def unfinished(self, cluster):
        return [
            *self._unanswered,
            *(job for job in self.accepted if job not in cluster.jobs.ended),
        ]
