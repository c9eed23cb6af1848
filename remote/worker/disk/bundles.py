"""The worker's cache of bundles and other blobs. Each is downloaded once, on a connection of its own."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from remote.access.find_master import Access
from remote.files.blobs import BlobFolder, BlobWriter
from remote.protocol.records import printable
from remote.system.host import hostname
from remote.transport.backoff import Backoff
from remote.transport.connection import TransportError
from remote.transport.event_loop import EventLoop
from remote.transport.session import Session


class Bundles:
    def __init__(self, loop: EventLoop, blobs: BlobFolder, access: Access, is_wanted: Callable[[str], bool]) -> None:
        self._loop, self.blobs, self._access, self._is_wanted = loop, blobs, access, is_wanted
        self._waiting: dict[str, list[Callable[[str], None]]] = {}
        self._threads = ThreadPoolExecutor(2, "xparl-bundles")
        self.received = 0
        """The bytes downloaded so far, by which the runner sees that downloads progress."""

    def require(self, digests: list[str], then: Callable[[str], None]) -> None:
        """Call `then` with an empty text once all the blobs are here, or else with the error."""
        for digest in digests:
            try:
                os.utime(f"{self.blobs.folder}/{digest}")
            except OSError:  # If the cause is more than a missing file, the download reports it.
                if digest not in self._waiting:
                    self._threads.submit(self._fetch, digest)
                self._waiting.setdefault(digest, []).append(
                    lambda error: then(error) if error else self.require(digests, then)
                )
                return
        then("")

    def _fetch(self, digest: str) -> None:
        error, backoff = "", Backoff()
        while True:
            try:
                self._download(digest)
            except TransportError:  # The master may be restarting.
                if self._is_wanted(digest):
                    time.sleep(backoff.next_delay_s())
                    continue
            except Exception as raised:  # The thread pool would swallow the error, and the jobs would wait for ever.
                error = printable(f"its shipped files could not be stored on {hostname()}: {raised}")
            break
        self._loop.post(self._fetched, digest, error)

    def _download(self, digest: str) -> None:
        with (
            Session.with_master(self._access.address, self._access.token) as session,
            closing(BlobWriter(self.blobs.folder, digest)) as writer,
        ):
            for data in session.download(digest):
                writer.write(data)
                self.received += len(data)
            writer.finish()

    def _fetched(self, digest: str, error: str) -> None:
        if not error and not self._is_wanted(digest):
            error = "it was withdrawn"
        for then in self._waiting.pop(digest):
            then(error)

    def trim(self, in_use: set[str]) -> None:
        """List the cache on a thread, but drop blobs on the event loop, so that none goes just as a job takes it."""
        self._threads.submit(lambda: self._loop.post(self.blobs.drop, self.blobs.surplus(in_use)))

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
