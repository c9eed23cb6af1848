"""End many actors side by side, in a bounded time."""

from __future__ import annotations

import time
from collections.abc import Collection

from remote.client.core import ClientCore
from remote.client.io.actor_driver import ActorDriver
from remote.client.output import notice
from remote.resources import format_duration

_GRACE_S = 1.0
"""How long calls whose results nobody wants any more may go on."""
_EXIT_S = 8.0
"""How long an idle actor gets to run `__del__`. One that is frozen or holds the GIL never hears that it should."""
_CONFIRMATION_S = 10.0
"""How long to wait for confirmation that killed actors are gone, which a stalled master or worker can delay."""


def end_all(client: ClientCore, killed: Collection[ActorDriver], stopped: Collection[ActorDriver], why: str) -> None:
    """Return once the actors' resources are free, or warn. The `stopped` ones run `__del__`, unless they stay busy."""

    def kill(drivers: Collection[ActorDriver]) -> None:
        for driver in drivers:
            driver.abandon_construction()
            driver.kill(why)

    def left_after(seconds: float, drivers: Collection[ActorDriver]) -> list[ActorDriver]:
        deadline = time.monotonic() + seconds
        return [driver for driver in drivers if not (client.cluster.closed or driver.await_end(deadline, seconds))]

    kill(killed)  # first, or a waiting request would be granted the resources that the others free
    for driver in stopped:
        driver.stop()
    kill([driver for driver in left_after(_GRACE_S, stopped) if not driver.call_queue.is_idle])
    kill(left_after(_EXIT_S, stopped))
    if left := left_after(_CONFIRMATION_S, [*killed, *stopped]):
        others = f" and {len(left) - 1} more" if len(left) > 1 else ""
        notice(
            f"the cluster has not confirmed the end of {left[0].call_queue.title}{others} in "
            f"{format_duration(_CONFIRMATION_S)}, so that room may not be free yet"
        )
    client.wait_for_files()
