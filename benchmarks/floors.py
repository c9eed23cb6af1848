"""The floors for a call on one machine: a pickled echo between two plain Python processes. Run as `python -m`."""

import mmap
import os
import pickle
import select
import signal
import socket
from functools import partial

from benchmarks.harness import check, emit, rate
from benchmarks.libraries import Library

MESSAGE_BYTES = 256


class SocketEnd:
    def __init__(self, sock, polls):
        self.send, self._receive, self._polls = sock.send, sock.recv, polls
        self._poller = select.poll()
        self._poller.register(sock, select.POLLIN)

    def receive(self):
        while self._polls and not self._poller.poll(0):
            pass
        return self._receive(MESSAGE_BYTES)


class PageEnd:
    """Each side writes a message to its own half of the page, and then the message's number before it."""

    def __init__(self, page, side):
        self._page, self._own, self._other = page, side * MESSAGE_BYTES, (1 - side) * MESSAGE_BYTES
        self._sent = self._received = 0

    def send(self, message):
        self._sent = (self._sent + 1) % 256
        self._page[self._own + 1 : self._own + 1 + len(message)] = message
        self._page[self._own] = self._sent

    def receive(self):
        page, other = self._page, self._other
        while page[other] == self._received:
            pass
        self._received = page[other]
        return page[other + 1 : other + MESSAGE_BYTES]


def socket_ends(polls):
    return [SocketEnd(sock, polls) for sock in socket.socketpair(type=socket.SOCK_SEQPACKET)]


def page_ends():
    page = mmap.mmap(-1, mmap.PAGESIZE)
    return [PageEnd(page, side) for side in (0, 1)]


FLOORS = {
    "on a Unix socket": partial(socket_ends, polls=False),
    "on a polled Unix socket": partial(socket_ends, polls=True),
    "on a polled page of shared memory": page_ends,
}


async def echo_rate(caller, server):
    if not (pid := os.fork()):
        while True:
            server.send(pickle.dumps(sum(pickle.loads(server.receive()))))

    async def step(number):
        caller.send(pickle.dumps((number, 1)))
        check(pickle.loads(caller.receive()) == number + 1)

    try:
        return await rate(step, rounds=3)
    finally:
        os.kill(pid, signal.SIGKILL)


async def main():
    for name, make_ends in FLOORS.items():
        emit(name, await echo_rate(*make_ends()))


if __name__ == "__main__":
    Library().run(main())
