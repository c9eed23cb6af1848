"""The master's end of the relay, for clients that reach no port but the master's.

The master's loop only decides where a pipe may lead, and hands frames over by reference. The relay's own thread moves
the bytes, and starts when the first client needs it.
"""

from __future__ import annotations

import errno
import logging
import os
import socket
import threading

from remote.master.state.accounts import Requester
from remote.master.state.cluster_state import ClusterState
from remote.protocol import messages as m
from remote.protocol.error_codes import Refusal
from remote.system import host
from remote.system.host import Address
from remote.transport import relay, sockets
from remote.transport.dead_peers import DeadPeerWatch
from remote.transport.event_loop import EventLoop
from remote.transport.listener import Listener, Peer
from remote.transport.relay import Frame, Pipes, RelayDestination

log = logging.getLogger(__name__)

_ZMTP_FIRST_BYTE = b"\xff"


def address_of(destination: RelayDestination, caller: Requester, cluster: ClusterState) -> Address:
    """Return where a pipe leads. Only a present worker will do, or a running actor that the caller may call."""
    if caller.role == "worker":
        raise Refusal("forbidden", "a worker's token can only be used to join as a worker")
    worker = cluster.workers.get(destination.worker)
    if worker is None:
        raise Refusal("not_found", "its worker has left the cluster")
    port = worker.spec.port
    if destination.job == relay.SEALED_PORT:
        port = worker.spec.sealed_port
    elif destination.job:
        job = cluster.jobs.get(destination.job)
        if job and not caller.may_touch(job.user):
            raise Refusal("forbidden", f"it belongs to {job.user}")
        route = job and not job.spec.command and cluster.jobs.followers.route(job)
        if not route or (route.worker.id, route.attempt) != (destination.worker, destination.attempt):
            raise Refusal("not_found", "no such actor is running")
        port = route.place.port
    return Address(host.worker_ip(worker.spec, Address(host.LOOPBACK, 0)), port)


class Relay:
    """The part of the relay that runs on the master's thread."""

    def __init__(self, loop: EventLoop, listener: Listener, cluster: ClusterState) -> None:
        self._loop, self._listener, self._cluster = loop, listener, cluster
        self._carrier: _Carrier | None = None

    def on_frame(self, peer: Peer, raw: memoryview) -> None:
        """Answer a client's frame, or pass it to the relay's thread. Raises `BadMessage`."""
        frame = relay.unpack(raw)
        caller = self._cluster.accounts.identify(peer.key)
        if caller is None:
            self._listener.send(peer, m.REVOKED)
            self.on_disconnect(peer)
        elif frame.kind == relay.PING:
            self._listener.transmit(peer, relay.pack(relay.PING))
        elif frame.kind == relay.OPEN:
            self._open(peer, caller, frame)
        elif self._carrier:
            self._carrier.loop.post(self._carrier.take, peer, frame)

    def _open(self, peer: Peer, caller: Requester, frame: Frame) -> None:
        try:
            address = address_of(frame.destination, caller, self._cluster)
        except Refusal as refusal:
            self._listener.transmit(peer, relay.pack(relay.CLOSE, frame.pipe, data=str(refusal).encode()))
            return
        silence_s = self._cluster.settings.connection_timeout_s
        self._carrier = self._carrier or _Carrier(self._loop, self._listener, silence_s)
        self._carrier.loop.post(self._carrier.open, peer, frame.pipe, address)

    def on_disconnect(self, peer: Peer) -> None:
        if self._carrier:
            self._carrier.loop.post(self._carrier.drop, peer)

    def close(self) -> None:
        if self._carrier:
            self._carrier.close()


class _Carrier:
    """The relay's thread, which moves bytes between clients' pipes and their sockets."""

    def __init__(self, master: EventLoop, listener: Listener, silence_s: float) -> None:
        self._master, self._listener, self._silence_s = master, listener, silence_s
        self.loop = EventLoop(on_error=lambda error: log.error("unexpected error in the relay", exc_info=error))
        self._clients: dict[Peer, Pipes] = {}
        self._thread = threading.Thread(target=self.loop.run, name="xparl-relay", daemon=True)
        self._thread.start()

    def open(self, peer: Peer, number: int, address: Address) -> None:
        def send(frame: bytes | memoryview) -> None:
            self._master.post(self._listener.transmit, peer, sockets.ready_to_send(frame))

        pipes = self._clients[peer] = self._clients.get(peer) or Pipes(self.loop, send)
        if number in pipes.open or len(pipes.open) >= relay.MOST_PIPES:
            why = f"the relay carries at most {relay.MOST_PIPES} connections for one program"
            send(relay.pack(relay.CLOSE, number, data=why.encode()))
        else:
            _Opening(self.loop, pipes, number, address, self._silence_s)

    def take(self, peer: Peer, frame: Frame) -> None:
        if pipes := self._clients.get(peer):
            try:
                pipes.take(frame)
            except m.BadMessage as error:
                self.drop(peer, str(error))

    def drop(self, peer: Peer, why: str = "") -> None:
        if pipes := self._clients.pop(peer, None):
            for pipe in list(pipes.open.values()):
                pipes.close(pipe, why)

    def close(self) -> None:
        self.loop.stop()
        self._thread.join()
        for peer in list(self._clients):
            self.drop(peer)
        self.loop.close()


class _Opening:
    """Connects a pipe to its far end, which must speak first, as ZeroMQ does.

    A worker names its own address, so without this check a false worker could lead clients to any other server.
    """

    def __init__(self, loop: EventLoop, pipes: Pipes, number: int, address: Address, silence_s: float) -> None:
        self._loop, self._pipes, self._address = loop, pipes, address
        self._sock: socket.socket | None = None
        self._pipe = pipes.add(number, lambda _: self._give_up())
        self._timer = loop.later(sockets.CONNECT_TIMEOUT_S, self._check_connected)
        try:
            socket.inet_pton(socket.AF_INET, address.host)  # Looking up a name would hold up every pipe.
            self._sock = sock = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
            loop.watch(sock.fileno(), self._on_greeting)
            DeadPeerWatch(loop, sock.fileno(), silence_s).set_limit(silence_s)
            code = sock.connect_ex(address)
            if code not in (0, errno.EINPROGRESS):
                raise OSError(code, os.strerror(code))
        except OSError as error:
            self._fail(error.strerror or str(error))

    def _check_connected(self) -> None:
        """Fail unless connected. A far end that is connected but silent is only stopped, and the client may wait."""
        assert self._sock
        try:
            self._sock.getpeername()
        except OSError:
            self._fail("no answer")

    def _on_greeting(self) -> None:
        assert self._sock
        try:
            greeting = self._sock.recv(1, socket.MSG_PEEK)
        except OSError as error:
            self._fail(error.strerror or str(error))
            return
        if greeting == _ZMTP_FIRST_BYTE:
            self._pipes.attach(self._pipe, self._release(self._sock))
        else:
            self._fail("what listens there is not xparl")

    def _fail(self, why: str) -> None:
        self._pipes.close(self._pipe, f"the master cannot reach {self._address}: {why}")

    def _release(self, sock: socket.socket) -> socket.socket:
        self._sock = None
        self._timer.cancel()
        self._loop.unwatch(sock.fileno())
        return sock

    def _give_up(self) -> None:
        self._timer.cancel()
        if self._sock:
            self._release(self._sock).close()
