"""What the real client runs on here: a simulated event loop, and simulated connections in place of ZeroMQ's."""

import contextlib
import itertools
from collections import deque
from functools import partial
from types import SimpleNamespace
from unittest import mock

from remote.client.cluster.actor_state import ActorState
from remote.client.io import actor_connector, actor_driver, cluster_driver, job_watch
from remote.protocol import messages as m
from remote.transport import backoff
from remote.transport.connection import TransportError
from remote.transport.event_loop import Timer
from tests.simulation.network import connect


class Loop:
    """Posted calls run a moment later and in order, so the user's next step can overtake them, as with a thread."""

    def __init__(self, node):
        self.node, self.ready = node, deque()

    def post(self, action, *args):
        self.ready.append(partial(action, *args))
        self.node.later(self.node.clock.between(0, 0.002), self._run_ready)

    def _run_ready(self):
        while self.ready:
            self.ready.popleft()()
        self.node.check_waits()

    def later(self, delay_s, action):
        timer = Timer(action)
        self.node.later(delay_s, lambda: timer.action and timer.action())
        return timer


class IoThreadOnLoop:
    context, orphaned = None, False
    buffer_pool = SimpleNamespace(allocate=bytearray)

    def __init__(self, node):
        self.loop = Loop(node)

    def attend(self, call_queue):
        self.loop.post(call_queue.service)

    adopt_now = attend

    def release(self, call_queue):
        pass


class ControlConnection:
    """To the master, or to the worker with the id that `dial_function` gives."""

    def __init__(self, loop, context, target, peer, on_message, on_close, dial_function=None):
        node = loop.node
        self._on_message, self._on_close = on_message, on_close
        self._answers, self._refs = {}, itertools.count(1)
        self._end, self._closed = None, False
        server = node.world.worker_with_id(dial_function) if dial_function else node.world.master
        if node.can_reach(server):
            self._end, far = connect(node, server)
            self._end.on_frame, self._end.on_close = self._take, partial(self._fail, "closed")
            server.accept(far)
        else:
            node.later(node.clock.between(0, 0.5), self._fail, "unreachable")

    def send(self, message, on_answer=None):
        ref = next(self._refs) if on_answer else 0
        if on_answer:
            self._answers[ref] = on_answer
        if self._closed:
            self.close()
        elif self._end:
            self._end.send(message, ref)

    def _take(self, frame):
        ref, message = m.decode(frame)
        self._answers.pop(ref, self._on_message)(message)

    def _fail(self, cause):
        if not self._closed:
            self.close()
            self._on_close(TransportError("the connection ended", cause))

    def close(self, linger_ms=0):
        self._closed = True
        if self._end:
            self._end.close()
        while self._answers:
            self._answers.popitem()[1](TransportError("the connection ended"))


class CallConnection:
    """Both the attempt to reach an actor, and the channel that it yields."""

    relayed, trouble, needs_poll, fds, sealed = False, "", False, (0,), None

    def __init__(self, router, worker, destination, target, on_open, on_error, on_lost):
        self._node, self._destination, self._on_lost = router.node, destination, on_lost
        self.end, self._frames = None, deque()
        self.lost = self.broken = False
        self._timer = router.loop.later(self._node.clock.between(0, 0.02), partial(self._dial, on_open, on_error))

    def _dial(self, on_open, on_error):
        worker = self._node.world.worker_with_id(self._destination.worker)
        actor = self._node.can_reach(worker) and worker.actors.get((self._destination.job, self._destination.attempt))
        if not actor:
            on_error("unreachable")
            return
        self.end, far = connect(self._node, worker)
        self.end.on_frame, self.end.on_close = self._arrived, self._on_lost
        actor.accept(far)
        on_open(self)

    def _arrived(self, frame):
        self._frames.append(frame)
        if self._destination.job in self._node.drivers:
            self._node.cluster.io_thread.attend(self._node.drivers[self._destination.job].call_queue)

    def send(self, frame):
        self.end.other.carry(frame)

    def receive(self, ready_fd, take):
        while self._frames:
            take(self._frames.popleft())
        self.broken = self.lost

    def close(self):
        self.end.close()

    def cancel(self):
        self._timer.cancel()


class WorkerRouter:
    routing = SimpleNamespace(learn=lambda welcome: None)

    def __init__(self, loop, context, routing):
        self.loop, self.node = loop, loop.node

    def dial_function_for(self, worker):
        return worker.id


@contextlib.contextmanager
def simulated_io(world):
    """Replace the sockets, threads, clock and random numbers under the client. All that decides anything is real."""
    enter, target = ActorState._enter, SimpleNamespace(endpoint="tcp://simulated")
    numbers = itertools.count()

    def noting_enter(state, phase):
        world.transitions.add((type(state.phase), type(phase)))
        enter(state, phase)

    def nothing(*_):
        return None

    with (
        mock.patch.multiple(
            cluster_driver,
            Connection=ControlConnection,
            Router=WorkerRouter,
            LendingDriver=lambda *_: SimpleNamespace(note_change=nothing, look=nothing, look_soon=nothing),
            TaskThread=nothing,
            FileDownloader=nothing,
            master_target=nothing,
            tokens=SimpleNamespace(new_id=lambda: next(numbers)),
        ),
        mock.patch.multiple(job_watch, Connection=ControlConnection, worker_target=nothing),
        mock.patch.multiple(
            actor_connector,
            RoutedDial=CallConnection,
            CallerChannel=lambda connection: connection,
            actor_target=lambda *_: target,
            time=SimpleNamespace(monotonic=lambda: world.clock.now),
        ),
        mock.patch.object(actor_driver, "notice", nothing),
        mock.patch.object(backoff._system_random, "random", world.random.random),
        mock.patch.object(ActorState, "_enter", noting_enter),
    ):
        yield
