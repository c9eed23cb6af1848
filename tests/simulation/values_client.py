"""A program that makes values and dependent calls at random. Its owner, inputs, held calls and functions are real."""

import pickle
from collections import deque
from concurrent.futures import Future
from functools import partial
from types import SimpleNamespace
from unittest import mock

from remote.calls import stream as s
from remote.calls.pickling import inputs as pickled_inputs
from remote.calls.pickling import values
from remote.calls.pickling.inputs import InputNotReady, SharedInput
from remote.calls.value_files import StoredResult
from remote.client import putting
from remote.client.futures import ErrorFactory, FutureObject, abandon, error_of, is_settled
from remote.client.inputs import Inputs
from remote.client.io import dependent_calls
from remote.client.io.held_calls import HeldCall
from remote.client.payloads import pickle_arguments
from remote.client.values.moving import ValueMover
from remote.exceptions import ActorDiedError, ClusterError, RemoteDeserializeError, ValueLostError
from remote.parallel.functions.calls import FunctionCalls, dependent_item
from remote.parallel.functions.future import FunctionFuture
from remote.parallel.functions.totals import Totals
from remote.parallel.pools.work_queue import pickled_item
from remote.shipping.state.pickling import NO_NEEDS
from tests.simulation.client import Call, Client
from tests.simulation.network import Violation
from tests.simulation.values_worker import SIZE, Transfer, reading

_VIEW = SimpleNamespace(lacking=lambda _: NO_NEEDS)
_SMALL = pickle.dumps("small"), ()


class FunctionCall(FunctionFuture):
    def _settle(self, outcome):
        if is_settled(self):
            raise Violation(f"two outcomes: {self}")
        super()._settle(outcome)


class Owner(Client):
    """It is also the dispatcher of its functions, whose processes it starts on any worker."""

    tracker = error = None

    def __init__(self, world):
        super().__init__(world)
        self.io_thread, self.values = self.cluster.io_thread, self.cluster.values
        self.io_thread.loop.soon = self.io_thread.loop.post
        owner, self._transfer = self.values.owner, Transfer(self)
        self.state, owner.list_workers = owner._state, self._list_workers
        tasks = SimpleNamespace(add=lambda *task: self.later(self.clock.between(0, 0.05), *task))
        ValueMover(owner, SimpleNamespace(copy=self._copy), self._transfer, tasks)
        self.values._transfer, self.values._workers_here = self._transfer, lambda: self._list_workers()[:1]
        self._functions = [FunctionCalls("f", retries, (b"", ()), False, self, Totals("f")) for retries in (0, 2, 2)]
        self._futures = deque(maxlen=8)
        """The futures that the program still has."""
        self._standard = []
        world.owners[self.id] = self

    # The program

    def use_values(self):
        random = self.clock.random
        action = random.random()
        if action < 0.05:
            self._standard.append(future := Future())
            self._futures.append(future)
        elif action < 0.15 and self._standard:
            self._settle_standard()
        elif action < 0.2 and self._futures:
            future = random.choice(self._futures)
            if isinstance(future, FunctionCall):
                future.cancel()
        elif action < 0.27:
            with mock.patch.multiple(putting, connect=SimpleNamespace(current_core=lambda: self), STORED_FROM_BYTES=0):
                self._futures.append(putting.put(0))
        elif action < 0.55 and self._handles:
            self._call_actor(*random.choice(self._handles[-3:]))
        else:
            self._call_function(random.choice(self._functions))

    def _settle_standard(self):
        future = self._standard.pop(0)
        future.set_result(1) if self.clock.random.random() < 0.8 else future.set_exception(KeyError())

    def _some_inputs(self):
        sound = [future for future in self._futures if not _has_failed(future) or self.clock.random.random() < 0.1]
        return self.clock.random.sample(sound, min(len(sound), self.clock.random.choice([0, 0, 1, 1, 2])))

    def _call_function(self, calls):
        futures = self._some_inputs()
        payload = pickle_arguments("f", (futures,), {}, waits=False)
        item = dependent_item(Inputs("f", payload), _VIEW) if futures else pickled_item(None, payload, _VIEW)
        item.key = future = FunctionCall(calls.open)
        abandon(future)
        self._futures.append(future)
        calls.open.unsent.add(future)
        calls.queue_when_ready(item) if futures else self.enqueue(calls, item)

    def _call_actor(self, wish, driver):
        if futures := self._some_inputs():
            inputs = Inputs("", pickle_arguments("", (futures,), {}, waits=False))
            call = Call(self.world, wish, driver.call_queue, next(driver.call_queue._numbers))
            call._check_error = bool  # An input's error is no fault of the actor's.
            self._calls.append(call)
            held = HeldCall(call, s.NEXT, str(call.number), None, None, 0)
            dependent_calls.hold(driver.call_queue, held, inputs, partial(self._fill, call, inputs))

    def _fill(self, call, inputs):
        if not inputs.error and not all(inputs._results):
            raise Violation(f"started too early: {call}")
        self.world.counts["held calls"] += 1
        return inputs.filled(may_wait=True), None

    def finish(self):
        while self._standard:
            self._settle_standard()
        super().finish()

    def drop_futures(self, kept):
        while len(self._futures) > kept:
            self._futures.popleft()

    @property
    def needed_values(self):
        """The keys of the values that the program can still ask for, and of the inputs for computing them again."""
        replies = [future._kept_reply() for future in self._futures if isinstance(future, FutureObject)]
        keys = {reply.buffers.key for reply in replies if reply and reply.kind == s.STORED}
        items = [recompute.args[0] for key, recompute in self.values.owner.recomputers.items() if key in keys]
        return keys | {value.key for item in items for value in _shared_inputs(item.payload)}

    def waits(self):
        computing = [value.key for value in self.state.values.values() if not (value.id or value.error)]
        return super().waits() + computing + [calls.unfinished for calls in self._functions if calls.unfinished]

    def check_waits(self):
        for driver in self.drivers.values():
            if driver.call_queue.pending and not self._is_under_way(driver):
                raise Violation(f"wait with no reason: {driver.job}")

    # The owner's transfers

    def _list_workers(self):
        master = self.world.master
        return [worker.spec for worker in master.cluster.workers.values()] if self.can_reach(master) else []

    def try_to_copy(self, key, value_id):
        """One round of `ValueReader`'s. Say whether the bytes were had."""
        value = self.state.current(key, value_id)
        for worker in list(value.holders.values()) if value else ():
            try:
                self._transfer.read(worker, value_id)
                return True
            except ClusterError as error:
                owner = self.values.owner
                owner.on_missing(worker.id, [value_id]) if error.code == "not_found" else owner.suspect(worker.id)
        return bool(value and value.is_here)

    def _copy(self, key, value_id, *_):
        self.values.owner.locate(key)
        copied = self.try_to_copy(key, value_id)
        self.world.counts["moves"] += copied
        return copied

    # The dispatcher

    def wake(self):
        pass

    def enqueue(self, calls, item):
        calls.queue.append(item)
        self.later(self.clock.between(0, 0.1), self._dispatch, calls)
        return True

    def _dispatch(self, calls):
        workers = [each for each in self.world.workers.values() if self.can_reach(each) and not each.state.why_closed]
        if batch := workers and calls.take(len(calls.queue) or 1):
            worker, job = self.clock.random.choice(workers), self.world.new_name()
            worker.functions.add(job)
            self._step(calls, batch, worker, job, self._running(worker, job, batch[0].payload))
        if calls.queue:
            self.later(0.2, self._dispatch, calls)

    def _step(self, calls, batch, worker, job, steps):
        """A process ends with its client or its worker, and now and then it crashes."""
        again = partial(
            self.clock.later, self.clock.between(0, 0.1), None, self._step, calls, batch, worker, job, steps
        )
        if self.alive and self.paused_until > self.clock.now:
            again()
        elif not (self.alive and worker.alive) or worker.state.is_leaving or self.clock.random.random() < 0.01:
            worker.functions.remove(job)
            if self.alive:
                calls.lose(batch, ErrorFactory.saying(ActorDiedError, "its process has gone"))
                self.later(0, self._dispatch, calls)
        elif not self.can_reach(worker) or worker.paused_until > self.clock.now:
            again()
        elif outcome := next(steps):
            worker.functions.remove(job)
            calls.finish(batch, [outcome])
        else:
            again()

    def _running(self, worker, job, payload):
        """Yield None for each step of the call, and then its outcome."""
        for value in _shared_inputs(payload):
            try:
                value_id = yield from reading(worker, job, self, value)
            except ValueLostError as error:
                self.world.note_loss(str(error))
                yield ErrorFactory.saying(ValueLostError, str(error))
            if value_id is None:
                yield ErrorFactory(lambda: RemoteDeserializeError.caused_by("", InputNotReady()))
            self.world.note_read(value.key, value_id)
        yield None
        value_id = self.world.new_name()
        is_stored = self.clock.random.random() < 0.8 and worker.hold(value_id, self, job)
        yield None
        yield (StoredResult(value_id, SIZE, worker.spec, []).encode(), ()) if is_stored else _SMALL


def _has_failed(future):
    return isinstance(future, FunctionCall) and (error_of(future) or future.cancelled())


def _shared_inputs(payload):
    found: list[SharedInput] = []
    token = pickled_inputs.read_shared.set(lambda value: found.append(value) or _SMALL)
    values.load(*payload)
    pickled_inputs.read_shared.reset(token)
    return found
