"""One seeded run: work under faults, then calm, in which every client must get its answers and all must return."""

import itertools
from unittest import mock

from msgspec.structs import replace

from remote.master.services import worker_service
from remote.protocol import messages as m
from remote.protocol.records import Gpu, Settings, WorkerSpec
from remote.resources import GIB, UNIT
from tests.simulation.client import Client
from tests.simulation.client_io import simulated_io
from tests.simulation.master import Disk, Master
from tests.simulation.network import Clock, Violation
from tests.simulation.submitter import Submitter
from tests.simulation.worker import Worker

_STORM_S = 10.0
_CALM_S = 120
_CUSTOM = {"big": (("fpga", UNIT), ("licence", 2 * UNIT)), "m0": (("licence", UNIT),), "m1": ()}


class World:
    settings = Settings(worker_timeout_s=2.0, client_timeout_s=4.0)
    silence_s = 4.0
    """How long a connection outlives the loss of its other end."""

    def __init__(self, seed, kinds=None):
        self.clock = Clock(seed)
        self.random = random = self.clock.random
        self._heartbeats_per_s = 1 if seed % 2 else worker_service.HEARTBEATS_PER_S
        """In every other run, two workers already make a cluster so large that they skip heartbeats."""
        self.disk = Disk()
        self.jobs, self.starts = {}, {}
        self.finished = set()
        """The jobs of which some attempt has really come to a good end."""
        self.faults = []
        self._names = itertools.count()
        self._stormy = True
        self.master = Master(self)
        self._machines = {"big": (2, 2), **{f"m{n}": (random.randint(1, 3), random.randint(0, 2)) for n in range(2)}}
        self.workers = {}
        for machine in list(self._machines)[: random.randint(1, 3)]:
            self._start_worker(machine)
        self.clients = []
        self.calls = []
        self.transitions = set()
        """The pairs of phases that clients' actors have gone through."""
        self.submitter = Submitter(self)
        # Each run has only some kinds of fault: with all of them at once, few actors would count as healthy.
        self._kinds = random.sample(FAULTS, random.randint(1, 5)) if kinds is None else kinds

    def run(self):
        with simulated_io(self), mock.patch.object(worker_service, "HEARTBEATS_PER_S", self._heartbeats_per_s):
            self._run()
        return self

    def _run(self):
        self.clients = [self._new_client() for _ in range(2)]
        self._work()
        self._use_actors()
        self.clock.later(1.0, None, self._strike)
        self.clock.run_for(_STORM_S)
        self._calm_down()
        clients = [client for client in self.clients if client.alive]
        self._require(lambda: [wait for client in clients for wait in client.waits()], "hang")
        for client in clients:
            client.later(0, client.depart)
        self._require(self._leftovers, "leak")

    def _work(self):
        if self._stormy:
            self.clock.later(self.random.expovariate(2), None, self._work)
            client = self.random.choice(self.clients)
            if self.random.random() < 0.2:
                self.submitter.later(0, lambda: self._stormy and self.submitter.ask())
            else:
                client.later(0, lambda: self._stormy and client.ask())

    def _use_actors(self):
        if self._stormy:
            self.clock.later(self.random.expovariate(8), None, self._use_actors)
            client = self.random.choice(self.clients)
            client.later(0, lambda: self._stormy and client.use_an_actor())

    def _strike(self):
        if self._stormy and self._kinds:
            self.clock.later(self.random.expovariate(0.8), None, self._strike)
            fault = self.random.choice(self._kinds)
            self.faults.append(fault.__name__)
            fault(self)

    def _calm_down(self):
        self._stormy = self.disk.full = False
        self.master.doom = None
        self.clock.longest_delay_s, self.clock.repeat_chance = 0.01, 0.0
        for client in self.clients:
            client.later(0, client.finish)

    def _require(self, faults, kind):
        for _ in range(2 * _CALM_S):
            self.clock.run_for(0.5)
            if not faults():
                return
            for worker in list(self.master.cluster.workers.values()):
                if worker.draining:
                    self.submitter.later(0, self.submitter.send, m.Drain(worker.spec.id, False))
        raise Violation(f"{kind}: {_CALM_S} s after the last fault there is still {faults()}")

    def _leftovers(self):
        cluster, workers = self.master.cluster, self.workers.values()
        specs, manager = [worker.spec for worker in workers], cluster.manager
        offered = sum(s.slots for s in specs), sum(s.cpu for s in specs) / UNIT, sum(len(s.gpus) for s in specs)
        found = {
            "no master": not self.master.alive,
            "jobs": [job.spec.id for job in cluster.jobs.live()],
            "stored jobs": not cluster.jobs.live() and [job for job in self.disk.load().jobs if job.is_live],
            "commands": self.submitter.unfinished(cluster),
            "clients": list(cluster.clients),
            "processes": [attempt for worker in workers for attempt in worker.processes],
            "reports": [attempt for worker in workers for attempt in worker.state.reports],
            "workers out": [w.spec.id for w in workers if not w.alive or w.state.phase != "registered"],
            "workers amiss": set(cluster.workers) ^ {spec.id for spec in specs},
            "drained": [w.spec.id for w in cluster.workers.values() if w.draining],
            "idlers": [spec.id for spec in specs if spec.idle_timeout_s],
            "resources": (manager.job_num, manager.cpu_num, manager.gpu_num) != offered,
            "custom resources": [
                worker
                for worker, entry in cluster.workers.items()
                if manager.capacity(worker).idle.custom != dict(entry.spec.custom)
            ],
        }
        return {what: value for what, value in found.items() if value}

    def check_grant(self, job):
        if job.grant.cpu != job.spec.resources.cpu:
            raise Violation(f"borrowed, though nobody is blocked: {job.spec.id}")

    # Comings and goings

    def _new_client(self):
        return Client(self)

    def worker_with_id(self, worker_id):
        return next((worker for worker in self.workers.values() if worker.spec.id == worker_id), None)

    def _start_worker(self, machine):
        cpus, gpus = self._machines[machine]
        specs = tuple(Gpu(n, f"{machine}-{n}", "Model", 16 * GIB) for n in range(gpus))
        idle_s = self.random.choice([0, 0, 1.0]) if self._stormy else 0
        spec = WorkerSpec(f"w{next(self._names)}", machine, cpus * UNIT, 8 * GIB, 4, specs, idle_timeout_s=idle_s)
        self.workers[machine] = Worker(self, replace(spec, custom=_CUSTOM[machine]))

    def end_worker(self, worker, silently=False):
        if worker.alive:
            worker.die(silently)
            self.clock.later(self.clock.between(0.05, 3), None, self._start_worker, worker.spec.hostname)

    def _start_master(self):
        if self.master.paused_until > self.clock.now:  # a paused machine starts nothing
            self.clock.later(self.master.paused_until - self.clock.now + 1e-6, None, self._start_master)
        else:
            self.master = Master(self)

    def crash_master(self, silently=False):
        if self.master.alive:
            self.master.die(silently)
            self.clock.later(self.clock.between(0.05, 4), None, self._start_master)

    def _victim(self, nodes=None):
        node = self.random.choice(nodes or [*self.workers.values(), *self.clients])
        node.troubled = True
        return node

    # Faults

    def crash_master_in_commit(self):
        self.master.doom = self.random.choice(["before", "after"])

    def cut_masters_power(self):
        if self.master.alive:
            self.crash_master()
            self.disk.lose_power(self.random.randint(1, 6))

    def stall_master(self):
        self.master.pause(self.clock.between(0.3, 6))

    def suspend_masters_machine(self):
        """Its kernel does not answer either, so the peers give up their connections."""
        duration_s = self.silence_s + self.clock.between(0, 2)
        self.master.pause(duration_s)
        self.master.cut_until = self.master.paused_until
        for end in self.master.ends:
            end.sever(duration_s, self.silence_s)

    def pause_everything(self):
        duration_s = self.clock.between(0.3, 6)
        for node in (self.master, *self.workers.values(), *self.clients):
            node.pause(duration_s)

    def fill_disk(self):
        self.disk.full = not self.disk.full
        client = self.random.choice(self.clients)
        client.later(0, lambda: self._stormy and client.ask())  # so that the write that fails is often a grant
        if self.disk.full and self.random.random() < 0.5:  # as somebody would, who saw the errors
            self.clock.later(self.clock.between(0.5, 2), None, self.crash_master)

    def crash_worker(self):
        self.end_worker(self._victim(list(self.workers.values())), silently=self.random.random() < 0.3)

    def stop_worker(self):
        worker = self._victim(list(self.workers.values()))
        worker.later(0, worker.leave)

    def drain_or_resume(self):
        order = m.Drain(self.random.choice(list(self.workers)), self.random.random() < 0.7)
        self.submitter.later(0, self.submitter.send, order)

    def crash_client(self):
        client = self._victim(self.clients)
        client.die(silently=self.random.random() < 0.3)
        self.clients[self.clients.index(client)] = self._new_client()

    def freeze(self):
        self._victim().pause(self.clock.between(0.3, 5))

    def partition(self):
        node, duration_s = self._victim(), self.clock.between(0.3, 6)
        node.cut_until = max(node.cut_until, self.clock.now + duration_s)
        for end in node.ends if duration_s > self.silence_s else ():
            end.sever(self.silence_s, self.silence_s)

    def reset_connection(self):
        for end in self._victim().ends:
            end.sever(self.clock.between(0, 0.2), self.clock.between(0, 1.5))

    def delay_messages(self):
        self.clock.longest_delay_s = self.random.choice([0.05, 0.3])

    def repeat_messages(self):
        self.clock.repeat_chance = self.random.choice([0.1, 0.5])


FAULTS = [
    World.crash_master,
    World.crash_master_in_commit,
    World.cut_masters_power,
    World.stall_master,
    World.suspend_masters_machine,
    World.pause_everything,
    World.fill_disk,
    World.crash_worker,
    World.stop_worker,
    World.drain_or_resume,
    World.crash_client,
    World.freeze,
    World.partition,
    World.reset_connection,
    World.delay_messages,
    World.repeat_messages,
]
