"""An actor's process: it reads real frames, runs the calls in order, and checks that none runs twice."""

from collections import deque

from remote.calls import stream as s
from tests.simulation.network import Violation


class Actor:
    def __init__(self, worker, attempt, on_stop):
        self._worker, self._attempt, self._on_stop = worker, attempt, on_stop
        self._ends, self._queue = [], deque()
        self._busy = self._exited = False

    def accept(self, end):
        stream = s.Stream(end.other.carry)
        end.on_frame = lambda frame: self._take(stream, frame)
        end.on_close = lambda: None
        self._ends.append(end)

    def exit(self):
        self._exited = True
        for end in self._ends:
            end.close()

    def _take(self, stream, frame):
        self._queue.extend((stream, record) for record in stream.feed(frame) if record.kind != s.HELLO)
        if not self._busy:
            self._next()

    def _next(self):
        self._busy = bool(self._queue)
        if self._busy:
            self._worker.later(self._worker.clock.random.choice([0, 0, 0.02, 0.3]), self._run, *self._queue.popleft())

    def _run(self, stream, record):
        if self._exited:
            return
        if record.kind == s.STOP:
            self._on_stop()
            return
        if record.name:
            call = self._worker.world.calls[int(record.name)]
            if call.ran_on:
                raise Violation(f"call ran twice: {call} on {call.ran_on}, and now on {self._attempt}")
            call.ran_on = self._attempt
        if record.seq:
            fails = record.kind == s.CREATE and self._worker.world.jobs[self._attempt[0]].constructor_fails
            stream.outbox.append(s.pack(s.ERROR if fails else s.VALUE, record.seq, record.name))
            stream.flush()
        self._next()
