"""A seeded run of programs that wait on themselves: sweeps of drivers, recursion, notebooks, and true deadlocks.

It checks that the jobs which compute never need more CPUs than their worker has, that only awaited jobs borrow and only
for lack of room, that every program ends, and that a deadlock is reported if and only if there is one.
"""

import math
from functools import partial
from unittest import mock

from msgspec.structs import replace

from remote.client.cluster.lending_state import LendingState
from remote.protocol import messages as m
from remote.protocol.records import Command, Ending, Gpu, JobSpec, WorkerSpec
from remote.resources import GIB, UNIT, Resources
from tests.simulation.client import Wish
from tests.simulation.client_io import simulated_io
from tests.simulation.lending_process import Process
from tests.simulation.network import Violation
from tests.simulation.worker import Worker
from tests.simulation.world import World

_STORM_S = 6.0
_GPU = Resources(gpu=UNIT)

LENDING_FAULTS = [
    World.crash_master,
    World.crash_master_in_commit,
    World.stall_master,
    World.crash_worker,
    World.delay_messages,
    World.repeat_messages,
]


def _work(process):
    yield process.clock.random.choice([0.01, 0.05, 0.5])


def _nest(process, held, depth):
    """Make actors that need no more than this process holds, and alternate between calls and work."""
    random = process.clock.random
    yield from _work(process)
    wanted = replace(held, cpu=random.choice([held.cpu, held.cpu, max(held.cpu // 2, UNIT // 2)]), gpu=0)
    if random.random() < 0.15:
        wanted = replace(wanted, priority="low")
    children = []
    for _ in range(random.randint(1, 2) if depth else 0):
        children.append((yield from process.make(wanted)))
    growth = [process.request(wanted)] if children and random.random() < 0.3 else []
    for _ in range(random.randint(1, 3) if children else 0):
        waits = [process.submit(child, partial(_nest, held=wanted, depth=depth - 1)) for child in children]
        yield from _work(process)
        yield from waits
        depth = 1
    for child in children + growth:
        process.destroy(child)


def _use_gpu(process):
    """Hold the only GPU for longer than it takes to report a deadlock, while others may wait for it."""
    child = yield from process.make(_GPU)
    yield process.submit(child, lambda _: iter([4.0]))
    process.destroy(child)


def _deadlock(process):
    """The process holds the only GPU, or its idle actor does."""
    if not (process.launch and process.launch.grant.gpus) and (yield from process.make(_GPU)).ending:
        return
    child = process.request(_GPU)
    process.world.doomed.add(child)
    yield child, lambda: child.is_built


def _notebook(process):
    old = []
    for _ in range(2):
        new = []
        for _ in range(process.clock.random.randint(1, 3)):
            new.append((yield from process.make(Resources(cpu=UNIT))))
        for child in old:
            process.destroy(child)
        old = new
        yield from [process.submit(child, _work) for child in new]


class HostingWorker(Worker):
    """Each attempt has a `Process`."""

    def __init__(self, world, spec):
        super().__init__(world, spec)
        self.hosted, self._launches = {}, {}

    def on_message(self, end, ref, message):
        if isinstance(message, m.Launch):
            self._launches[message.spec.id, message.attempt] = message
        super().on_message(end, ref, message)

    def die(self, silently=False):
        super().die(silently)
        for process in self.hosted.values():
            process.die(silently)

    def _tell_to_attach(self, attempt):
        if attempt in self.hosted:
            self.hosted[attempt].later(0.01, self.hosted[attempt].attach)

    def _listen(self, attempt):
        if attempt not in self._ended:
            on_exit = partial(self.later, 0, self._end, attempt, Ending("finished", "exited"))
            program = self.world.programs.get(attempt[0])
            self.hosted[attempt] = Process(self.world, program, self._launches[attempt], self, on_exit)
        super()._listen(attempt)

    def _stop(self, attempt, ending):
        self.later(self.clock.between(0, 0.1), self._end, attempt, ending)

    def _end(self, attempt, ending):
        if attempt in self.hosted:
            self.hosted.pop(attempt).die()
        super()._end(attempt, ending)

    def _check_hardware(self):
        """Bookings change while jobs run, so `check_cpus` looks at the jobs that compute instead."""


class LendingWorld(World):
    def __init__(self, seed, kinds=None):
        self.processes, self.children, self.programs, self.doomed = [], {}, {}, set()
        self.borrowers, self.deadlocks = set(), 0
        super().__init__(seed, [])
        self.master.cluster.accounts.add("ann", "user", bytes(32))
        faults = [*LENDING_FAULTS, LendingWorld.kill_process, LendingWorld.reset_process_connection]
        self._kinds = self.random.sample(faults, self.random.randint(0, 3)) if kinds is None else kinds

    def run(self):
        tick = LendingState.tick

        def noting_tick(state, elapsed_s):
            was_claiming = state.is_claiming
            tick(state, elapsed_s)
            for process in self.processes if was_claiming and state.may_run else ():
                process.runs_unasked |= bool(process.cluster) and process.state is state

        with simulated_io(self), mock.patch.object(LendingState, "tick", noting_tick):
            for _ in range(self.random.randint(2, 5)):
                self.clock.later(self.clock.between(0, _STORM_S / 2), None, self._start_program)
            self.clock.later(1.0, None, self._strike)
            self.clock.run_for(_STORM_S)
            self._calm_down()
            self._require(self._leftovers, "hang")
        return self

    def _start_program(self):
        kind = self.random.choice(["sweep", "sweep", "sweep", "gpu", "deadlock", "notebook", "stuck notebook"])
        if "notebook" in kind:
            Process(self, _notebook if kind == "notebook" else _deadlock)
            return
        priority = self.random.choice(["normal", "normal", "normal", "low"]) if kind == "sweep" else "normal"
        held = Resources(cpu=self.random.choice([UNIT, UNIT, 2 * UNIT]), priority=priority)
        program = {"sweep": partial(_nest, held=held, depth=2), "gpu": _use_gpu, "deadlock": _deadlock}[kind]
        held = replace(held, gpu=UNIT) if kind == "deadlock" else held
        spec = JobSpec("template", kind, held, command=Command(), waits_if_unfit=True)
        tasks = [m.Task(f"j{len(self.jobs) + n}", (b"true",)) for n in range(self.random.randint(1, 2))]
        for task in tasks:
            self.jobs[task.id], self.programs[task.id] = Wish(self.submitter, spec, math.inf), program
        self.submitter.later(0, self.submitter.hand_in, m.SubmitCommands(spec, tasks, self.random.choice(["", "ann"])))

    def _start_worker(self, machine):
        gpus = (Gpu(0, "gpu", "Model", 16 * GIB),) if machine == "big" else ()
        spec = WorkerSpec(f"w{next(self._names)}", machine, self._machines[machine][0] * UNIT, 8 * GIB, 64, gpus)
        self.workers[machine] = HostingWorker(self, spec)

    def _leftovers(self):
        return super()._leftovers() | {process.id: "runs" for process in self.processes if process.alive}

    # Invariants

    def check_cpus(self, worker):
        manager = self.master.cluster.manager
        working = [each for each in worker.hosted.values() if each.is_working] if worker else []
        # A process whose master is absent goes on without its turn, and a preempted one is about to be killed.
        counted = [each.launch.spec for each in working if not each.runs_unasked]
        counted = [spec for spec in counted if not manager.is_preempted(spec.id)]
        if worker and sum(spec.resources.cpu for spec in counted) > worker.spec.cpu:
            raise Violation(f"ran without a CPU: one of {[spec.id for spec in counted]} on {worker.spec.id}")

    def check_grant(self, job):
        if job.grant.cpu == job.spec.resources.cpu:
            return
        self.borrowers.add(job.spec.id)
        if not self.children[job.spec.id].is_awaited:
            raise Violation(f"borrowed in order to grow: {job.spec.id}")
        cluster = self.master.cluster
        others = [cluster.manager.capacity(worker) for worker in cluster.workers if worker != job.grant.worker]
        has_room = any(not each.closed and each.offer(job.spec.resources) for each in others)
        if has_room and not (cluster.jobs.queued or job.grant.priority == "low"):
            raise Violation(f"borrowed beside free room: {job.spec.id}")

    def note_ending(self, child):
        if "deadlock" in child.ending.text:
            self.deadlocks += 1
            if child not in self.doomed:
                raise Violation(f"false deadlock: {child.ending.text}")

    # Faults

    def _some_process(self):
        return self.random.choice([each for each in self.processes if each.alive] or [None])

    def kill_process(self):
        if process := self._some_process():
            process.exit()

    def reset_process_connection(self):
        for end in getattr(self._some_process(), "ends", ()):
            end.sever(self.clock.between(0, 0.2), self.clock.between(0, 1.5))
