"""Connects to a worker or an actor directly if that works, and otherwise through the master's relay.

Only a completed handshake counts, since on a laptop's network a worker's address may belong to another machine. Nothing
is sent on a connection before it has been chosen, so trying both cannot repeat a call.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from functools import partial

from remote.protocol.messages import Welcome
from remote.protocol.records import Settings, WorkerSpec
from remote.system import host
from remote.system.host import Address
from remote.transport.dial import Dial, DialFunction, OnError, OnLost, OnOpen
from remote.transport.event_loop import EventLoop, Timer
from remote.transport.relay import Pipe, RelayDestination
from remote.transport.sockets import Context, ErrorKind, Socket, Target
from remote.transport.tunnel import Tunnel

DIRECT, RELAY = False, True

_RELAY_DELAY_S = 1.25  # The relay is tried when a direct dial has had no answer for this long, enough for one resend.
_SHORT_RELAY_DELAY_S = 0.1  # This delay applies instead once any worker has needed the relay.
_GRACE_S = 0.5  # When the relay opens first, a direct dial that has connected gets this long. Its peer may be busy.
_RETRY_DIRECT_S = 60.0  # This long after a worker needed the relay, new connections try a direct dial first again.
_ERRORS_BY_USEFULNESS = "denied", "handshake", "unreachable"


class Routing:
    """What a process has learnt about reaching a cluster's workers. It has no socket, so a forked child may keep it."""

    def __init__(self, address: Address, master: Target, warn: Callable[[str], object]) -> None:
        self._address, self._warn = address, warn
        self.master = master._replace(silence_s=Settings().connection_timeout_s)
        self.beside_master = False
        self.proven: set[str] = set()  # The workers that have passed a handshake at their own address.
        self._relayed_at: dict[str, float] = {}
        self._forwarded = False  # The master has a loopback address but is on another machine, as behind `ssh -L`.

    def learn(self, welcome: Welcome) -> None:
        self.master = self.master._replace(silence_s=welcome.settings.connection_timeout_s)
        self.beside_master = welcome.machine == host.machine_id()
        self._forwarded = host.is_loopback(self._address.host) and not self.beside_master

    def order(self, worker: WorkerSpec) -> tuple[bool, ...]:
        """Return the kinds of connection to try, in order."""
        if os.environ.get("XPARL_TRANSPORT") == "relay":
            return (RELAY,)
        if self.beside_master or worker.machine == host.machine_id():  # The master reaches no more than this process.
            return (DIRECT,)
        if self._forwarded and worker.id not in self.proven:
            return (RELAY,) if worker.id in self._relayed_at else (RELAY, DIRECT)
        recent = worker.id in self._relayed_at and time.monotonic() - self._relayed_at[worker.id] < _RETRY_DIRECT_S
        return (RELAY, DIRECT) if recent else (DIRECT, RELAY)

    @property
    def relay_delay_s(self) -> float:
        return _SHORT_RELAY_DELAY_S if self._relayed_at else _RELAY_DELAY_S

    def is_relayed(self, worker: WorkerSpec) -> bool:
        return worker.id in self._relayed_at

    def note_relayed(self, worker: WorkerSpec, tried_direct: bool) -> None:
        """Remember that a worker was reached through the relay, and warn the first time that happens."""
        first = not self._relayed_at
        if tried_direct or worker.id not in self._relayed_at:
            self._relayed_at[worker.id] = time.monotonic()
        if first:
            why = "there is no direct connection to the workers"
            if tried_direct:
                why = f"{worker.hostname} is not reached directly"
            relayed = f"traffic is relayed by the master at {self._address}"
            self._warn(f"{why}, so {relayed}. That is slower, and needs it up")


class Router:
    """Dials workers and actors on one event loop. Close the router before its ZeroMQ context."""

    def __init__(self, loop: EventLoop, context: Context, routing: Routing) -> None:
        self.loop, self.context, self.routing = loop, context, routing
        self._tunnel: Tunnel | None = None

    @property
    def tunnel(self) -> Tunnel:
        self._tunnel = self._tunnel or Tunnel(self.loop, self.context, self.routing.master)
        return self._tunnel

    def dial_function_for(self, worker: WorkerSpec) -> DialFunction:
        return partial(RoutedDial, self, worker, RelayDestination(worker.id))

    def close(self) -> None:
        if self._tunnel:
            self._tunnel.close()


class RoutedDial:
    """Like a `Dial` of `target`, but direct or relayed, whichever works. If neither does, `Routing` learns nothing."""

    def __init__(
        self,
        router: Router,
        worker: WorkerSpec,
        destination: RelayDestination,
        target: Target,
        on_open: OnOpen,
        on_error: OnError,
        on_lost: OnLost,
    ) -> None:
        self._router, self._worker, self._destination, self._target = router, worker, destination, target
        self._on_open, self._on_error, self._on_lost = on_open, on_error, on_lost
        self._untried = list(router.routing.order(worker))
        self._direct: Dial | None = None
        self._relay: Dial | None = None
        self._pipe: Pipe | None = None
        self._timer: Timer | None = None
        self._error_kinds: list[ErrorKind] = []
        self._tried_direct = False
        self.relayed = False
        self.trouble = ""  # The reason that the relay gave when it failed or broke.
        self._try_next()

    def _try_next(self) -> None:
        self._set_timer()
        if self._untried.pop(0) == RELAY:
            self._dial_relay()
            return
        self._tried_direct = True
        if self._untried:
            self._set_timer(self._router.routing.relay_delay_s, self._try_next)
        worker, target = self._worker, self._target
        if target.server_key or worker.id in self._router.routing.proven or worker.machine == host.machine_id():
            self._dial_direct(target, self._direct_opened)
        else:  # A stranger at that address would see the password, so the worker must first prove its key there.
            endpoint = f"{target.endpoint.rpartition(':')[0]}:{worker.port}"
            self._dial_direct(target._replace(endpoint=endpoint, server_key=worker.key), self._worker_proven)

    def _set_timer(self, delay_s: float = 0.0, action: Callable[[], None] | None = None) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self._router.loop.later(delay_s, action) if action else None

    # The direct connection

    def _dial_direct(self, target: Target, on_open: OnOpen) -> None:
        router = self._router
        self._direct = Dial(router.loop, router.context, target, on_open, self._direct_failed, self._on_lost)

    def _worker_proven(self, _: Socket) -> None:
        self._router.routing.proven.add(self._worker.id)
        self._drop_direct()
        self._dial_direct(self._target, self._direct_opened)

    def _direct_opened(self, socket: Socket) -> None:
        self._set_timer()
        self._drop_relay()
        self._router.routing.proven.add(self._worker.id)
        self._on_open(socket)

    def _direct_failed(self, kind: ErrorKind) -> None:
        self._direct = None
        self._try_next_or_fail(kind)

    def _drop_direct(self) -> None:
        if self._direct:
            self._direct.cancel()
            self._direct = None

    # The relay

    def _dial_relay(self) -> None:
        router = self._router
        try:
            endpoint, self._pipe = router.tunnel.open(self._destination, self._pipe_closed)
        except OSError as error:
            self.trouble = str(error)
            self._set_timer(0, lambda: self._relay_failed("unreachable"))
            return
        # The tunnel detects silence. On loopback, the kernel could only mistake a slow connection for a dead one.
        target = self._target._replace(endpoint=endpoint, silence_s=86_400)
        self._relay = Dial(router.loop, router.context, target, self._relay_opened, self._relay_failed, self._on_break)

    def _relay_opened(self, socket: Socket) -> None:
        def choose() -> None:
            self._router.routing.note_relayed(self._worker, self._tried_direct)
            self._drop_direct()
            self.relayed = True
            self._on_open(socket)

        if self._direct and self._direct.connected:
            self._set_timer(_GRACE_S, choose)
        else:
            choose()

    def _on_break(self) -> None:
        if self.relayed:
            self._on_lost()
        else:
            self._set_timer()
            self._relay_failed("unreachable")

    def _pipe_closed(self, why: str) -> None:
        self.trouble = why

    def _relay_failed(self, kind: ErrorKind) -> None:
        self._drop_relay()
        self._try_next_or_fail("unreachable" if self.trouble else kind)

    def _drop_relay(self) -> None:
        if self._relay:
            self._relay.cancel()
        if self._pipe:
            self._router.tunnel.pipes.close(self._pipe)
        self._relay = self._pipe = None

    def _try_next_or_fail(self, kind: ErrorKind) -> None:
        self._error_kinds.append(kind)
        if kind == "denied" or not (self._untried or self._direct or self._relay):
            self.cancel()
            self._on_error(min(self._error_kinds, key=_ERRORS_BY_USEFULNESS.index))
        elif self._untried:
            self._try_next()

    def cancel(self, linger_ms: int = 0) -> None:
        self._set_timer()
        self._drop_direct()
        self._drop_relay()
