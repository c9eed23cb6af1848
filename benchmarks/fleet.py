"""Simulated workers, which run the real state machine on real encrypted sockets. Their jobs end when told to.

Real workers would each have a machine. These share the master's cores, so they run at the lowest priority.
"""

import gc
import multiprocessing
import os
import random

from remote.protocol import messages as m
from remote.protocol.records import Ending, MemoryLimit, Place, WorkerLoad, WorkerSpec
from remote.resources import GIB, UNIT
from remote.transport import sockets
from remote.transport.backoff import Backoff
from remote.transport.connection import Connection
from remote.transport.event_loop import EventLoop
from remote.worker.state import Start, WorkerState

PER_PROCESS = 2500  # A connection takes four descriptors.
_PROCESSES = multiprocessing.get_context("spawn")


class Fleet:
    """The workers' processes, as the benchmark sees them."""

    def __init__(self, count, target, settings):
        self._parts = []
        for first in range(0, count, PER_PROCESS):
            ours, theirs = _PROCESSES.Pipe()
            counts = _PROCESSES.RawArray("q", 2)
            numbers = range(first, min(first + PER_PROCESS, count))
            _PROCESSES.Process(target=_serve, args=(numbers, target, settings, theirs, counts), daemon=True).start()
            self._parts.append((ours, counts))

    @property
    def registered(self):
        return sum(counts[0] for _, counts in self._parts)

    @property
    def launched(self):
        return sum(counts[1] for _, counts in self._parts)

    def end_jobs(self, count):
        """End this many jobs in all, each as soon as it has started."""
        for index, (pipe, _) in enumerate(self._parts):
            pipe.send(len(range(index, count, len(self._parts))))


def _serve(*args):
    os.nice(19)
    gc.disable()
    sockets.raise_descriptor_limit()
    _Part(*args).loop.run()


class _Part:
    def __init__(self, numbers, target, settings, pipe, counts):
        self.loop, self.context = EventLoop(), sockets.new_context(50_000)
        self.target, self.settings, self.counts = target, settings, counts
        self.jobs_to_end, self.random = 0, random.Random(numbers.start)
        self.workers = [_Worker(self, number) for number in numbers]
        self.loop.watch(pipe.fileno(), lambda: self._end_jobs(pipe.recv()))

    def _end_jobs(self, count):
        self.jobs_to_end = count
        for worker in self.workers:
            self.loop.soon(worker.let_go)


class _Worker:
    def __init__(self, part, number):
        self.part, self.held, self.backoff, self.is_registered = part, [], Backoff(), False
        name = f"host{number}"
        spec = WorkerSpec(f"w{number}", name, UNIT, GIB, 8, machine=name, memory_limits=(MemoryLimit(name, GIB),))
        self.state = WorkerState(spec, part.settings)
        part.loop.later(part.random.random(), self.start)

    def start(self):
        self.dial()
        self.part.loop.every(self.part.settings.heartbeat_s, self.heartbeat)

    def dial(self):
        part = self.part
        self.connection = Connection(part.loop, part.context, part.target, "the master", self.on_message, self.on_close)
        self.apply(self.state.connected)

    def on_message(self, message):
        self.apply(self.state.handle, message)
        if isinstance(message, m.Registered):
            self.backoff.reset()
            self.note_registered(True)

    def on_close(self, _):
        self.state.disconnected()
        self.note_registered(False)
        self.part.loop.later(self.backoff.next_delay_s(), self.dial)

    def note_registered(self, is_registered):
        self.part.counts[0] += is_registered - self.is_registered
        self.is_registered = is_registered

    def heartbeat(self):
        self.state.sampled(WorkerLoad(self.part.random.random(), 1 << 20))
        self.apply(self.state.heartbeat, [])

    def let_go(self):
        while self.held and self.part.jobs_to_end:
            self.part.jobs_to_end -= 1
            attempt = self.held.pop()
            self.state.ended(attempt, Ending("finished", "was destroyed", 0))
            self.apply(self.state.gone, attempt)

    def apply(self, event, *args):
        event(*args)
        for action in self.state.take():
            if isinstance(action, m.Message):
                self.connection.send(action)
            elif isinstance(action, Start):
                self.part.counts[1] += 1
                self.held.append((action.launch.spec.id, action.launch.attempt))
                self.apply(self.state.listening, self.held[-1], Place(1))
                self.let_go()
