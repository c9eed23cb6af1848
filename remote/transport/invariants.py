"""Ends a daemon whose own state can no longer be trusted. Recovery is then the same as after a crash."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import ParamSpec

from remote.exceptions import ClusterError
from remote.transport.event_loop import EventLoop

log = logging.getLogger(__name__)

P = ParamSpec("P")


class StateGuard:
    def __init__(self, loop: EventLoop, role: str) -> None:
        self._loop, self._role = loop, role
        self.error: Exception | None = None

    def run(self, action: Callable[P, object], *args: P.args, **kwargs: P.kwargs) -> None:
        """Run an action on the daemon's own state. If the action raises, stop the loop and skip all later actions."""
        if self.error is None:
            try:
                action(*args, **kwargs)
            except Exception as error:
                self.error = error
                log.critical("the %s's own state is broken, so it ends", self._role, exc_info=error)
                self._loop.stop()

    def raise_error(self) -> None:
        if self.error:
            raise ClusterError(
                f"the {self._role} ended, since its own state was broken ({self.error!r}). "
                "This is a bug in xparl, and the log has its traceback. Start it again to go on"
            )
