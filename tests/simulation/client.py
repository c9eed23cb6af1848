"""A program that uses the real client at random, and checks that each call gets one outcome and each wait a reason."""

import math
import threading
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace

from remote.calls import stream as s
from remote.client.cluster import phases
from remote.client.futures import FutureObject, abandon, error_of, listen
from remote.client.io.actor_driver import ActorDriver, Creation
from remote.client.io.cluster_driver import ClusterDriver
from remote.client.payloads import NOTHING
from remote.exceptions import ActorDiedError, ResourceError
from remote.protocol import messages as m
from remote.protocol.records import Group, Interface, JobSpec
from remote.resources import GIB, UNIT, Resources
from tests.simulation.client_io import IoThreadOnLoop
from tests.simulation.network import Node, Violation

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
    Resources(cpu=UNIT // 2, custom=(("licence", UNIT),)),
    Resources(gpu=UNIT, custom=(("fpga", UNIT),)),
    Resources(custom=(("licence", 2 * UNIT),), priority="low"),
]
"""Each fits the first machine."""


@dataclass(eq=False)
class Wish:
    """A job that somebody has asked for, and how it behaves."""

    client: "Client"
    spec: JobSpec
    life_s: float
    constructor_fails: bool = False
    group: list["Wish"] = field(default_factory=list)
    drivers: list[ActorDriver] = field(default_factory=list)
    """Its creator's, and then those of the clients that were given a handle."""

    @property
    def unwanted(self):
        was_told_of_end = self.drivers and self.drivers[0].freed.is_set()
        return was_told_of_end or any(driver.state.stopping or driver.state._cancel_reason for driver in self.drivers)


class Call(FutureObject):
    def __init__(self, world, wish, call_queue, seq):
        super().__init__(call_queue, seq)
        self._world, self._wish, self.number = world, wish, len(world.calls)
        self.ran_on = None
        abandon(self)
        world.calls.append(self)

    def _settle(self, outcome):
        if self._is_settled():
            raise Violation(f"two outcomes: {self}")
        super()._settle(outcome)
        if not error_of(self):
            if outcome.name and (outcome.name != str(self.number) or not self.ran_on):
                raise Violation(f"wrong result: {self} got that of call {outcome.name}")
        elif not (self._world.faults or self._wish.constructor_fails):
            self._check_error(error_of(self).make())

    def _check_error(self, error):
        """While nothing has gone wrong, a call fails only if its actor was refused, or ended before it ran the call."""
        was_refused = "was refused" in str(error) or "cannot be ended" in str(error) or "not known" in str(error)
        if self.ran_on or not (was_refused or isinstance(error, ActorDiedError | ResourceError)):
            raise Violation(f"needless error: {self}, which ran on {self.ran_on}, got {error!r}")


class Client(Node):
    def __init__(self, world):
        super().__init__(world)
        access = SimpleNamespace(address="master", token=None, call_secret=b"")
        self.cluster = ClusterDriver(IoThreadOnLoop(self), access, None, master_can_return=True)
        self.drivers = {}
        self.id = self.cluster.client_id
        self._post = self.cluster.io_thread.loop.post
        self._handles = []
        """Pairs of a wish and this client's reference to its actor."""
        self._calls = []
        self._finished = False

    def ask(self):
        random, jobs = self.clock.random, self.world.jobs
        size, shape, per_worker = random.choice([1, 1, 1, 1, 2, 3]), random.choice(_SHAPES), random.choice([0, 1, 2])
        detached = random.random() < 0.1
        timeout_s = random.choice([0.5, 3.0] if detached or size > 1 else [0.5, 3.0, math.inf, math.inf])
        life_s = random.choice([0.3, 2.0] if detached else [0.3, 2.0, 2.0, math.inf])
        group, group_id = [], f"g{len(jobs)}"
        for rank in range(size):
            spec = JobSpec(
                f"j{len(jobs)}",
                "Actor",
                shape,
                Interface(max_restarts=random.choice([0, 2])),
                name=random.choice([None, None, None, "a", "b"]),
                detached=detached,
                group=Group(group_id, size, rank, per_worker) if size > 1 else None,
                start_timeout_s=timeout_s,
                waits_if_unfit=random.random() < 0.5,
                if_exists=random.choice(["error", "get", "get", "replace", "replace"]) if size == 1 else "error",
            )
            jobs[spec.id] = wish = Wish(self, spec, life_s, random.random() < 0.05, group)
            group.append(wish)
            driver = self._new_handle(wish, creation=Creation(spec, {}))
            driver.construction = self._call(wish, driver, s.CREATE, "")
            driver.begin()
            if size > 1:
                listen(driver.construction, partial(self._end_group_on_error, group))
            elif spec.name:
                driver.creation.answered.add_done_callback(lambda _, wish=wish: self._post(self._use_existing, wish))

    def _use_existing(self, wish):
        """If the master has found an actor under the name, go on with that one, as `if_exists="get"` does."""
        if found := wish.drivers[0].creation.existing:
            other = self.world.jobs[found.job]
            if (other.spec.name, wish.spec.if_exists) != (wish.spec.name, "get"):
                raise Violation(f"wrong actor: {wish.spec} was given {other.spec}")
            if not self._finished and all(other is not known for known, _ in self._handles):
                self._new_handle(other, found.route).begin()

    def _end_group_on_error(self, group, construction):
        if error_of(construction):
            for wish in group:
                wish.drivers[0].kill("was ended with its group")

    def _new_handle(self, wish, route=None, creation=None):
        spec = wish.spec
        driver = ActorDriver(self.cluster, self.drivers, spec.id, "Actor", spec.interface, route, creation)
        wish.drivers.append(driver)
        self._handles.append((wish, driver))
        return driver

    def _call(self, wish, driver, kind, name):
        self._calls.append(driver.call_queue.submit(kind, name, NOTHING, partial(Call, self.world, wish)))
        return self._calls[-1]

    def use_an_actor(self):
        random = self.clock.random
        if random.random() < 0.15:
            self._take_a_handle()
        elif self._handles:
            wish, driver = random.choice(self._handles[-6:])
            action = random.random()
            if action < 0.06:
                driver.kill("was destroyed by force")
            elif action < 0.12:
                driver.stop()
            else:
                for _ in range(random.randint(1, 3)):  # NEXT is a call that ships none of the program's state
                    self._call(wish, driver, s.NEXT, str(len(self.world.calls)))

    def _take_a_handle(self):
        """As from `get_actor`, or from a pickle, whose route may be out of date."""
        known = {wish for wish, _ in self._handles}
        wishes = [wish for wish in self.world.jobs.values() if wish.drivers and wish not in known]
        if wishes:
            wish = self.clock.random.choice(wishes[-4:])
            self._new_handle(wish, wish.drivers[0].route).begin()

    def finish(self):
        """Drop the handles that came from others, and destroy the actors that would never end by themselves."""
        self._finished = True
        for wish, driver in self._handles:
            if not driver.creation:
                self._post(driver.on_dropped, threading.RLock())
            elif wish.life_s == math.inf:
                driver.stop()

    def waits(self):
        """All that the program still waits for, and the actors that the client has not forgotten."""
        calls = [call for call in self._calls if not call._is_settled()]
        unfreed = [
            driver
            for _, driver in self._handles
            if (driver.creation or driver.state.stopping) and not driver.freed.is_set()
        ]
        drivers = [*unfreed, *self.drivers.values()]
        return calls + [(driver.job, [phase.__name__ for phase in driver.state.story]) for driver in drivers]

    def check_waits(self):
        """Whenever a call has no outcome, the client can say why, and something is under way that will end the wait."""
        for driver in self.drivers.values():
            if not driver.call_queue.is_idle and not (driver.wait_reason() and self._is_under_way(driver)):
                raise Violation(
                    f"wait with no reason: {driver.job} after {[phase.__name__ for phase in driver.state.story]}"
                )

    def _is_under_way(self, driver):
        match driver.state.phase:
            case phases.Submitting() | phases.Locating():
                return driver.state.needs_master and self.cluster._ticking
            case phases.Connecting():
                return driver._connector._attempt is not None
            case phases.Connected():
                return driver._connector.channel.end in self.ends and not driver.call_queue.in_doubt
            case _:
                return self.cluster._ticking

    def depart(self):
        self.troubled = True
        self.cluster.apply(self.cluster.state.master.tell, m.Detach())
        self.die()
