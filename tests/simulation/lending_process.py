"""A process that runs a nested program on the real `LendingState`. Its calls go from memory to memory."""

import math
from collections import deque
from types import SimpleNamespace

from remote.client.cluster.lending_state import Observation
from remote.client.io.cluster_driver import ClusterDriver
from remote.protocol import messages as m
from remote.protocol.records import JobSpec
from tests.simulation.client import Wish
from tests.simulation.client_io import IoThreadOnLoop
from tests.simulation.network import Node

_LOOK_S = 0.25


class Child:
    """A creator's view of one actor."""

    def __init__(self, spec):
        self.spec, self.calls = spec, deque()
        self.is_queued = self.is_accepted = self.is_built = False
        self.ending = None
        self.is_awaited = False


class Process(Node):
    """A program is a generator. It yields seconds of work, or a child with the condition that it is blocked on."""

    def __init__(self, world, program=None, launch=None, worker=None, on_exit=None):
        super().__init__(world)
        self.launch, self.worker, self._on_exit = launch, worker, on_exit
        self.child = world.children.get(launch.spec.id) if launch else None
        self.secret = launch.secret if launch else None
        self.children, self.drivers, self.cluster = {}, {}, None
        self.is_working = self.runs_unasked = False
        self.id = f"process-{len(world.processes)}"
        self._program, self._wait, self._call = program and program(self), None, None
        self._is_watching = self._has_just_stopped = self._wants_to_run = False
        self._worked_at = self.clock.now
        world.processes.append(self)
        if self.child:
            self._program = (seconds for seconds in [0.05])  # This is the constructor.
        self._tick()
        self.later(0, self._step)

    # What programs do

    def request(self, resources):
        self.attach()
        spec = JobSpec(f"j{len(self.world.jobs)}", "Actor", resources, start_timeout_s=math.inf, waits_if_unfit=True)
        self.world.jobs[spec.id] = Wish(self, spec, math.inf)
        self.children[spec.id] = self.world.children[spec.id] = child = Child(spec)
        self._tell(m.Submit(spec))
        return child

    def make(self, resources):
        child = self.request(resources)
        yield child, lambda: child.is_built
        return child

    def submit(self, child, program):
        call = SimpleNamespace(program=program, is_done=False)
        child.calls.append(call)
        return child, lambda: call.is_done

    def destroy(self, child):
        self.cluster.apply(self.cluster.state.master.ask, m.Cancel(child.spec.id), lambda _: None)

    # The client

    def attach(self):
        if self.cluster is None:
            access = SimpleNamespace(address="master", token=None, call_secret=b"")
            self.cluster = ClusterDriver(IoThreadOnLoop(self), access, None, master_can_return=True)
            self.state = state = self.cluster.state.lending
            state.in_job, state.report = bool(self.launch), m.ProcessActivity(0, "running", is_actor=bool(self.child))
            self.cluster.state.actors = _Actors(self)
            self.id = self.cluster.client_id

    def check_waits(self):
        pass

    def _tell(self, message):
        self.cluster.apply(self.cluster.state.master.tell, message)

    def attached(self):
        for child in self.children.values():
            if not child.ending:
                self._tell(m.Follow(child.spec.id) if child.is_accepted else m.Submit(child.spec))

    def handle(self, update):
        child = self.children[update.job]
        child.is_accepted, child.is_queued = True, getattr(update, "state", "") == "queued"
        if isinstance(update, m.Declined):
            child.ending = update
        elif update.state not in ("queued", "running"):
            child.ending = update.ending
            self.world.note_ending(child)
        self.later(0, self._look)

    def _tick(self):
        self.later(_LOOK_S if self._program is None and not self.child else self.clock.between(0.01, 0.1), self._tick)
        self._step()
        self._look()

    def _look(self):
        if self.cluster is None or self._wants_to_run:
            return
        awaited = self._wait[0] if self._wait else None
        is_quiet = not self.is_working and self.clock.now - self._worked_at > _LOOK_S
        seen = Observation(
            awaits=(awaited.spec.id,) if awaited else (),
            awaits_queued=bool(awaited and awaited.is_queued),
            has_waits=bool(awaited),
            is_idle=self._program is None,
            has_just_stopped=bool(awaited) or self._program is None,
            is_quiet=is_quiet,
            is_stuck=is_quiet,
        )
        if self.state.observe(seen):
            self.runs_unasked = False
            self.cluster.apply(lambda: None)

    # The user's thread

    def _step(self):
        if self.is_working or not self._has_something_to_do():
            return
        self._wants_to_run = True
        if self.cluster and not self.state.may_run:
            self.cluster.apply(self.state.claim)
            if not self.state.may_run:
                return
        self._wants_to_run, self._wait = False, None
        if self._program is None:
            self._call = self.child.calls.popleft()
            self._program = self._call.program(self)
        self._advance()

    def _has_something_to_do(self):
        if self._wait:
            return self._wait[0].ending or self._wait[1]()
        return self._program or (self.child and self.child.calls)

    def _advance(self):
        step, self._worked_at = next(self._program, None), self.clock.now
        self.is_working = isinstance(step, float)
        if self.is_working:
            self.world.check_cpus(self.worker)
            self.later(step, self._advance)
            return
        if step:
            self._wait, step[0].is_awaited = step, True
        elif self.child:
            self._program, self.child.is_built = None, True
            if self._call:
                self._call.is_done = True
        else:
            self.exit()
            return
        self._look()

    def exit(self):
        if self.alive:
            if self.cluster:
                self._tell(m.Detach())
            self.die()
            if self._on_exit:
                self._on_exit()


class _Actors(dict):
    """Stands in for the client's actors, whose real state machines the other world tests."""

    def __init__(self, process):
        actor = SimpleNamespace(attached=process.attached, handle=process.handle, needs_master=True, has_timeout=False)
        actor.tick = actor.cluster_gone = lambda _: None
        super().__init__(all=actor)

    def __contains__(self, job):
        return True

    def __missing__(self, job):
        return self["all"]
