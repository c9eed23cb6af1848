"""Simulated time, processes that can pause or die, and connections that deliver in order or break."""

import heapq
import itertools
import random
from collections import deque

from remote.protocol import messages as m


class Violation(AssertionError):
    """A promise of the cluster was broken."""


class Clock:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.now = 0.0
        self.steps = 0
        self.longest_delay_s = 0.01
        self.repeat_chance = 0.0
        self._events = []
        self._order = itertools.count()

    def later(self, delay_s, node, action, *args):
        """With a node, the action waits while that is paused, and is dropped once it is dead."""
        heapq.heappush(self._events, (self.now + delay_s, next(self._order), node, action, args))

    def between(self, low, high):
        return self.random.uniform(low, high)

    def run_for(self, duration_s):
        end = self.now + duration_s
        while self._events and self._events[0][0] <= end:
            self.now, _, node, action, args = heapq.heappop(self._events)
            if node and not node.alive:
                continue
            if node and node.paused_until > self.now:  # it wakes to its timers and its sockets in any order
                self.later(node.paused_until - self.now + self.between(1e-6, 0.005), node, action, *args)
            else:
                self.steps += 1
                action(*args)
        self.now = end


class Node:
    """One process. Subclasses have `on_message(end, ref, message)` and `on_close(end)`."""

    def __init__(self, world):
        self.world, self.clock = world, world.clock
        self.alive = True
        self.paused_until = self.cut_until = 0.0
        self.ends = []
        self.secret = None
        """The credential of the job that the process is part of. Any other process has the owner's."""
        self.troubled = False
        """A fault has struck this node itself, so the master may rightly give up on it."""

    def can_reach(self, peer):
        return peer is not None and peer.alive and max(self.cut_until, peer.cut_until) <= self.clock.now

    def later(self, delay_s, action, *args):
        self.clock.later(delay_s, self, action, *args)

    def pause(self, duration_s):
        self.paused_until = max(self.paused_until, self.clock.now + duration_s)

    def die(self, silently=False):
        """A machine that loses power closes nothing; its peers find out when their probes go unanswered."""
        self.alive = False
        for end in list(self.ends):
            if silently:
                end.sever(0, self.world.silence_s)
            else:
                end.close()


class End:
    """One end of a connection. Every message goes through the real encoding."""

    def __init__(self, node):
        self.node, self.clock = node, node.clock
        self.other = None
        self.severed = False
        self._inbox = deque()
        self._busy_until = 0.0
        self.on_frame = lambda frame: node.on_message(self, *m.decode(frame))
        self.on_close = lambda: node.on_close(self)
        node.ends.append(self)

    def send(self, message, ref=0):
        frame = m.encode(message, ref)
        self.other.carry(frame)
        if self.clock.repeat_chance and self.clock.random.random() < self.clock.repeat_chance:
            self.other.carry(frame)

    def close(self):
        if self in self.node.ends:
            self.node.ends.remove(self)
            self.other.carry(None)

    def sever(self, notice_s, other_notice_s):
        """Lose some of what is under way and all that follows. Each side finds out in its own time."""
        if not self.severed:
            for end, delay_s in ((self, notice_s), (self.other, other_notice_s)):
                end.severed = True
                for _ in range(self.clock.random.randint(0, len(end._inbox))):
                    end._inbox.pop()
                end.node.later(delay_s, end._closed)

    def carry(self, frame):
        if not self.severed:
            self._inbox.append(frame)
            self._busy_until = max(self._busy_until, self.clock.now + self.clock.between(0, self.clock.longest_delay_s))
            self.node.later(self._busy_until - self.clock.now, self._deliver)

    def _deliver(self):
        if (cut_s := max(self.node.cut_until, self.other.node.cut_until) - self.clock.now) > 0:
            self.node.later(cut_s + 1e-6, self._deliver)
        elif self._inbox and self in self.node.ends:
            if (frame := self._inbox.popleft()) is None:
                self._closed()
            else:
                self.on_frame(frame)

    def _closed(self):
        if self in self.node.ends:
            self.node.ends.remove(self)
            self.on_close()


def connect(node, peer):
    """The two ends of a new connection."""
    near, far = End(node), End(peer)
    near.other, far.other = far, near
    return near, far


class Dialler(Node):
    """A node that keeps a connection to the master, as a worker does. Subclasses have `on_open`."""

    def __init__(self, world):
        super().__init__(world)
        self.connection = None
        self.later(0, self._dial)

    def send(self, message, ref=0):
        if self.connection:
            self.connection.send(message, ref)

    def on_close(self, end):
        self.connection = None
        self.later(self.clock.between(0.05, 0.3), self._dial)

    def _dial(self):
        master = self.world.master
        if not self.can_reach(master):
            self.later(self.clock.between(0.1, 1.0), self._dial)
            return
        self.connection, far = connect(self, master)
        master.accept(far)
        self.on_open()
