"""Serves values to the worker's own jobs, which pass and receive descriptors, so that no byte is copied.

Each request brings a socket for its answer. A job that is told to fetch a value holds that socket open meanwhile, and
other jobs that want the value wait until it closes. So a value reaches the worker once, and a death frees the others.
"""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Callable
from functools import partial

from remote.calls.value_files import OpenFile
from remote.job_protocol import messages as job_messages
from remote.protocol import messages as m
from remote.protocol.records import WorkerSpec
from remote.system.linux import reopen
from remote.transport.event_loop import EventLoop
from remote.worker.sealed_requests import answer
from remote.worker.value_ledger import ValueEntry
from remote.worker.values.arrivals import Arrival
from remote.worker.values.store import ValueStore


class JobValueRequests:
    """`why_closed` says why the worker takes no further value, or gives an empty text."""

    def __init__(self, loop: EventLoop, store: ValueStore, spec: WorkerSpec, why_closed: Callable[[], str]) -> None:
        self._loop, self._store, self._spec, self._why_closed = loop, store, spec, why_closed
        self._fetching: dict[tuple[str, str], list[socket.socket]] = {}
        """For each user and value that one job is fetching, the jobs that wait for it."""
        self.arrivals: dict[tuple[str, str], Arrival] = {}
        """Those of them that are being copied, by the same keys."""

    def handle(self, launch: m.Launch, request: job_messages.JobMessage | None, fds: list[int]) -> None:
        """Take the descriptors over. A request whose descriptors were cut off is answered by their closing."""
        if isinstance(request, job_messages.OpenValue) and len(fds) == 1:
            self._open(launch.user, request.id, socket.socket(fileno=fds.pop()))
        elif isinstance(request, job_messages.TakeSpareFile) and len(fds) == 1 and not self._why_closed():
            # A value that has been moved is freed here while readers may still be on their way to it.
            with socket.socket(fileno=fds.pop()) as asker:
                if (spare := self._store.spares.take(launch.user, request.size)) is not None:
                    answer(asker, job_messages.ValueOpened(), [spare])
                    os.close(spare)
        elif isinstance(request, job_messages.StoreValue) and len(fds) == 2 and not self._why_closed():
            fd, asker = fds.pop(), socket.socket(fileno=fds.pop())
            entry = ValueEntry(request.id, launch.user, request.client, os.fstat(fd).st_size, launch.spec.id)
            self._store.add(entry, fd, partial(self._on_stored, asker))
        for fd in fds:
            os.close(fd)

    def _on_stored(self, asker: socket.socket, error: str) -> None:
        with asker:
            if not error:
                answer(asker, job_messages.ValueStored(self._spec))

    def _open(self, user: str, value_id: str, asker: socket.socket) -> None:
        entry, key = self._store.ledger.entries.get(value_id), (user, value_id)
        if entry and entry.user == user:
            with asker, contextlib.suppress(OSError):
                fd = reopen(self._store.descriptor(value_id), os.O_RDONLY)
                answer(asker, job_messages.ValueOpened(), [fd])
                os.close(fd)
        elif key in self._fetching:
            self._fetching[key].append(asker)
        else:
            self._fetching[key] = []
            self._loop.watch(asker.fileno(), partial(self._on_fetcher_ready, key, asker))
            answer(asker, job_messages.FetchValue())

    def _on_fetcher_ready(self, key: tuple[str, str], fetcher: socket.socket) -> None:
        fds: list[int] = []
        message = job_messages.receive(fetcher, fds)
        if isinstance(message, job_messages.BeginArrival) and len(fds) == 1:
            self.arrivals[key] = Arrival(OpenFile(fds[0]))
            answer(fetcher, job_messages.ArrivalBegun(self._spec))
        elif isinstance(message, job_messages.Arrived) and key in self.arrivals:
            self.arrivals[key].note_size(message.size)
        else:
            self._on_fetch_over(key, fetcher)

    def _on_fetch_over(self, key: tuple[str, str], fetcher: socket.socket) -> None:
        if arrival := self.arrivals.pop(key, None):
            arrival.end()
        self._loop.unwatch(fetcher.fileno())
        fetcher.close()
        for asker in self._fetching.pop(key):
            self._open(*key, asker)
