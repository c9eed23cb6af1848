"""The monitor's connection to the master, which the web server's threads share."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from remote.credentials import tokens
from remote.credentials.tokens import Token
from remote.exceptions import ClusterError
from remote.protocol import messages as m
from remote.protocol.records import Principal, WorkerSpec
from remote.system.host import Address
from remote.transport.connection import TransportError
from remote.transport.session import Session

T = TypeVar("T")
M = TypeVar("M", bound=m.Message)

_TIMEOUT_S = 5.0
_REUSE_FACTOR = 10  # However many people watch, each kind of listing takes about a tenth of the master's time at most.
_LONGEST_REUSE_S = 5.0  # This limit keeps the pages from falling far behind.


class MasterDown(ClusterError):
    pass


class MasterConnection:
    """While the master is down, `ask` fails at once. Only `reconnect` waits, so web requests never pile up."""

    def __init__(self, address: Address, token: Token) -> None:
        self.address, self._token = address, token
        self.cluster_id = token.master_key[:4].hex()
        self._lock = threading.Lock()
        self._session: Session | None = None
        self._viewers: dict[bytes, Principal] | None = None

    @property
    def is_up(self) -> bool:
        return self._session is not None

    def reconnect(self) -> None:
        session = Session.with_master(self.address, self._token, _TIMEOUT_S)
        try:
            self._viewers = session.ask(m.GetViewers(), m.Viewers).by_digest
        except ClusterError:
            session.close()
            raise
        self._session = session

    def ask(self, question: m.Message, kind: type[M]) -> M:
        with self._lock:
            if self._session:
                try:
                    return self._session.ask(question, kind)
                except TransportError:
                    self._session.close()
                    self._session = None
        raise MasterDown(f"the master on port {self.address.port} does not answer")

    def viewer(self, key: str) -> Principal | None:
        """Return whose key this is, or None. The master is asked each time, so that a revocation holds at once."""
        try:
            self.refresh_viewers()
        except MasterDown:
            if self._viewers is None:
                raise
        assert self._viewers is not None
        return self._viewers.get(tokens.password_key(key.encode()))

    def refresh_viewers(self) -> None:
        self._viewers = self.ask(m.GetViewers(), m.Viewers).by_digest

    def worker(self, spec: WorkerSpec) -> Session:
        """Connect to a worker. The session has the owner's rights, so check the viewer's rights first."""
        return Session.with_worker(spec, self.address, self._token.secret, _TIMEOUT_S)


class CachedAnswer(Generic[T]):
    """Reuses an answer for a multiple of the time that fetching it took. So a small cluster's answer is always new."""

    def __init__(self, fetch: Callable[[], T], clock: Callable[[], float] = time.monotonic) -> None:
        self._fetch, self._clock = fetch, clock
        self._lock = threading.Lock()
        self._kept: tuple[float, T] | None = None

    def get(self) -> T:
        with self._lock:
            began = self._clock()
            if self._kept is None or began >= self._kept[0]:
                value = self._fetch()
                now = self._clock()
                self._kept = now + min((now - began) * _REUSE_FACTOR, _LONGEST_REUSE_S), value
            return self._kept[1]

    def expire(self) -> None:
        with self._lock:
            self._kept = None
