"""One seeded run with shared values and dependent calls, under the faults of `world.py`.

It checks that no two readers see different computations of a value, that a value lasts as long as its owner needs it
and no longer, and that each dependent call gets one outcome, in its handle's order.
"""

import gc
import itertools
from collections import Counter
from types import SimpleNamespace
from unittest import mock

from remote.calls import value_files
from remote.client.io import cluster_driver
from remote.client.values import moving, owner
from remote.worker.values import service
from tests.simulation import world
from tests.simulation.actor import Actor
from tests.simulation.network import Violation
from tests.simulation.values_client import Owner
from tests.simulation.values_worker import HoldingWorker, Store


class ValueWorld(world.World):
    def __init__(self, seed, kinds=None):
        self.owners, self.counts = {}, Counter()
        self._read, self._latest_run, self._numbers = {}, {}, itertools.count()
        super().__init__(seed, kinds)
        if kinds is None:
            self._kinds += self.random.sample([world.World.crash_worker, ValueWorld.dismiss_worker], 1)

    def run(self):
        run_call = Actor._run

        def run_in_order(actor, stream, record):
            run_call(actor, stream, record)
            if record.name and record.seq:
                self._check_order(self.calls[int(record.name)])

        gc.disable()  # Only the program decides when a value is freed, so a circle of references shows as a leak.
        try:
            with (
                mock.patch.object(Actor, "_run", run_in_order),
                mock.patch.object(owner, "notice", lambda _: self.counts.update(["recomputations"])),
                mock.patch.object(moving, "random", SimpleNamespace(Random=lambda _: self.random)),
                mock.patch.object(cluster_driver, "worker_target", lambda *_: SimpleNamespace(endpoint="")),
                mock.patch.multiple(
                    value_files,
                    new_value_id=self.new_name,
                    temporary_file=lambda: SimpleNamespace(fd=-1, offer=""),
                    write=lambda *_: 1,
                ),
            ):
                return super().run()
        finally:
            gc.enable()

    def new_name(self):
        return f"v{next(self._numbers)}"

    def note_read(self, key, value_id):
        self.counts["reads"] += 1
        if self._read.setdefault(key, value_id) != value_id:
            raise Violation(f"two computations were read: {self._read[key]} and {value_id}, of {key}")

    def note_loss(self, text):
        self.counts["losses"] += 1
        if "was freed" in text or set(self.faults) <= _HARMLESS:
            raise Violation(f"needless loss: {text}")

    def _check_order(self, call):
        if call.ran_on:
            if self._latest_run.get(call._queue, -1) > call.number:
                raise Violation(f"out of order: {call} ran after call {self._latest_run[call._queue]}")
            self._latest_run[call._queue] = call.number

    def _start_worker(self, machine):
        with mock.patch.object(world, "Worker", HoldingWorker), mock.patch.object(service, "ValueStore", Store):
            super()._start_worker(machine)

    def _new_client(self):
        return Owner(self)

    def _work(self):
        super()._work()
        for _ in range(8):
            client = self.random.choice(self.clients)
            client.later(self.clock.between(0, 0.5), lambda client=client: self._stormy and client.use_values())

    def _require(self, faults, kind):
        super()._require(faults, kind)
        if kind == "hang":
            for client in self.clients:  # The futures that are kept must end with their client.
                client.later(0, client.drop_futures, self.random.choice([0, 3]))
            super()._require(self._unneeded_copies, "leak")

    def _unneeded_copies(self):
        owners = [client for client in self.owners.values() if client.alive]
        keys = {key for client in owners for key in client.state.values}
        kept = {key for client in owners for key in client.needed_values}
        known = {(worker, each) for client in owners for worker, ids in client.state.on_worker.items() for each in ids}
        workers = [worker for worker in self.workers.values() if worker.alive]
        return sorted(keys - kept) + sorted({(w.spec.id, each) for w in workers for each in w.entries} - known)

    def _leftovers(self):
        held = [each for worker in self.workers.values() if worker.alive for each in worker.entries]
        return super()._leftovers() | ({"values": held} if held else {})

    def end_worker(self, worker, silently=False):
        for entry in list(worker.entries.values()) if worker.alive else ():
            worker.check_unneeded(entry, "not handed on")
        super().end_worker(worker, silently)

    def dismiss_worker(self):
        """Unlike `stop_worker`, this is no excuse for losing a value."""
        worker = self.random.choice(list(self.workers.values()))
        worker.is_dismissed = True
        worker.later(0, worker.leave)


_HARMLESS = {"drain_or_resume", "dismiss_worker", "delay_messages", "repeat_messages", "crash_master"}
