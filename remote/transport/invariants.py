"""Ending a daemon whose own state can no longer be trusted. Recovery is then the same as after a crash."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import ParamSpec

from remote.exceptions import ClusterError
from remote.transport.event_loop import EventLoop

log = logging.getLogger(__name__)

P = ParamSpec("P")


class StateGuard:
    def __init__(self, reactor: EventLoop, role: str) -> None:
        self._reactor, self._role = reactor, role
        self.fault: Exception | None = None

    def run(self, action: Callable[P, object], *args: P.args, **kwargs: P.kwargs) -> None:
        """For work on the daemon's own state. If it raises, the loop is stopped, and no such work is done again."""
        if self.fault is None:
            try:
                action(*args, **kwargs)
            except Exception as error:
                self.fault = error
                log.critical("the %s's own state is broken, so it ends", self._role, exc_info=error)
                self._reactor.stop()

    def raise_fault(self) -> None:
        if self.fault:
            raise ClusterError(
                f"the {self._role} ended, since its own state was broken ({self.fault!r}). "
                "This is a bug in xparl, and the log has its traceback. Start it again to go on"
            )
