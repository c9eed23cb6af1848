"""The master's event loop, which connects the decisions in `cluster` to a socket, a clock and the store."""

import getpass
import logging
import os
import time
from pathlib import Path

from remote.credentials import tokens
from remote.files.blobs import BlobFolder
from remote.home.locations import private_folder
from remote.master.client_exits import watch_for_exit
from remote.master.cluster import RECONNECT_GRACE_S, Cluster
from remote.master.services.blob_service import BlobService
from remote.master.services.relay import Relay
from remote.master.state.accounts import owner_token
from remote.master.state.cluster_state import Identity, StoredState
from remote.master.state.event_file import EventFile
from remote.master.state.journal import Sends, Writes
from remote.protocol import messages as m
from remote.protocol.records import Settings, printable
from remote.system import host
from remote.transport.event_loop import EventLoop
from remote.transport.invariants import StateGuard
from remote.transport.listener import Listener, Peer

log = logging.getLogger(__name__)

_BLOB_MESSAGES = m.PutBlob, m.GetBlob
_TICK_S = 0.1
_GATHER_S = 0.02
_MANY_WORKERS = 50
"""With this many workers, the master pauses after a batch of only heartbeats, to read more of them at once."""


class Master:
    """Listens from construction on; serves in `run`, until `stop`. Without `durable` nothing is stored."""

    def __init__(self, folder: Path, port: int, settings: Settings, durable: bool = True) -> None:
        self._blobs = BlobFolder(private_folder(folder / "blobs"))
        self._store = None
        if durable:
            from remote.master.state.store import Store  # The embedded cluster never loads SQLite.

            self._store = Store(folder / "master.db")
        secret = self._store.secret() if self._store else tokens.new_secret()
        stored = self._store.load() if self._store else StoredState([], [], [])
        self.token = owner_token(secret)
        self._loop = EventLoop(on_error=lambda error: log.error("unexpected error", exc_info=error))
        self._guard = StateGuard(self._loop, "master")
        self._listener = Listener(self._loop, self, secret, settings.client_timeout_s, self._after_batch)
        try:
            self.port = self._listener.bind(settings.host, (port, port))
        except Exception:
            self._close()
            raise
        self.address = host.Address(settings.host or host.outward_address(), self.port)
        identity = Identity(secret, _user_name(), str(self.address), host.machine_id())
        self.cluster = Cluster(identity, settings, stored, self._blobs, time.time())
        self._blob_service = BlobService(self._blobs, durable)
        self._relay = Relay(self._loop, self._listener, self.cluster)
        self._listener.on_relayed = self._on_relayed
        self._only_heartbeats = True
        self._step_due = False
        self._batch_time = 0.0
        """Messages that are read together count as simultaneous."""
        self._last_tick = time.monotonic()
        self._event_file = EventFile(self.cluster.journal.events, folder / "events.json" if durable else None)

    def run(self) -> None:
        """Serve until `stop`. On a broken invariant, store and send nothing more, and raise. Jobs go on running."""
        self._loop.every(_TICK_S, self._tick)
        self._loop.every(30, lambda: self._blobs.trim(self.cluster.jobs.blobs_in_use))
        try:
            self._flush()
            self._loop.run()
            self._guard.run(self.cluster.close)
            self._flush()
            self._guard.raise_error()
        finally:
            self._event_file.close()
            self._relay.close()
            self._close()

    def stop(self) -> None:
        """End the cluster. Safe from any thread, and from a signal handler."""
        self._loop.stop()

    def _close(self) -> None:
        self._listener.close(linger_ms=1000)
        self._loop.close()
        if self._store:
            self._store.close()

    def admits(self, key: bytes) -> bool:
        return self.cluster.accounts.identify(key) is not None

    def on_message(self, peer: Peer, ref: int, message: m.Message) -> None:
        if type(message) is not m.Heartbeat:
            self._only_heartbeats = False
        if isinstance(message, _BLOB_MESSAGES) and self.admits(peer.key):
            self._listener.send(peer, self._blob_service.answer(peer, message), ref)
        elif not self._guard.error:
            self._batch_time = self._batch_time or time.time()
            try:
                self.cluster.handle(peer, ref, message, self._batch_time)
            except Exception:  # The message may be to blame. If the state is still valid, the listener only refuses it.
                self._guard.run(self.cluster.validate)
                if not self._guard.error:
                    raise

    def _on_relayed(self, peer: Peer, frame: memoryview) -> None:
        self._only_heartbeats = False
        self._relay.on_frame(peer, frame)

    def on_disconnect(self, peer: Peer) -> None:
        self._relay.on_disconnect(peer)
        self._blob_service.abandon(peer)
        greeting = self.cluster.greeting_of(peer)
        self._guard.run(self.cluster.disconnect, peer)
        if greeting:
            watch_for_exit(self._loop, greeting, RECONNECT_GRACE_S, lambda: self._on_client_exit(greeting))

    def _on_client_exit(self, greeting: m.Attach) -> None:
        self._guard.run(self.cluster.note_client_exit, greeting)
        self._flush()

    def _after_batch(self, count: int) -> None:
        self._flush()
        if self._only_heartbeats and len(self.cluster.workers) >= _MANY_WORKERS:
            self._listener.pause(_GATHER_S)
        self._only_heartbeats, self._batch_time = True, 0.0

    def _tick(self) -> None:
        before, self._last_tick = self._last_tick, time.monotonic()
        self._guard.run(self.cluster.tick, self._last_tick - before, time.time())
        self._flush()
        self._event_file.keep_up()

    def _flush(self) -> None:
        sends: Sends = []
        self._guard.run(lambda: sends.extend(self.cluster.settle(self._commit)))
        for peer, message, ref in sends:
            try:
                self._listener.send(peer, message, ref)
            except (OverflowError, ValueError) as error:  # A message that cannot be encoded must not stop the others.
                log.exception("failed to send a message")
                self._listener.send(peer, m.Refused("internal", f"the request failed: {error!r}"), ref)
        if self.cluster.long_tasks and not (self._step_due or self._guard.error):
            self._step_due = True
            self._loop.soon(self._take_step)

    def _take_step(self) -> None:
        self._step_due = False
        self._guard.run(self.cluster.long_tasks.advance)
        self._flush()

    def _commit(self, writes: Writes) -> None:
        if self._store:
            self._store.commit(writes, self.cluster.must_sync)


def _user_name() -> str:
    try:
        return printable(getpass.getuser())
    except (KeyError, OSError):  # A container's user often has no name.
        return f"uid{os.getuid()}"
