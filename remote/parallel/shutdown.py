"""Ending many actors side by side, in a bounded time."""

from __future__ import annotations

import time
from collections.abc import Collection

from remote.client.client import Client
from remote.client.io.actor_ref import ActorRef
from remote.client.output import notice
from remote.resources import format_duration

_GRACE_S = 1.0
"""For calls whose results nobody wants any more."""
_FAREWELL_S = 8.0
"""For an idle actor to run `__del__`. One that is frozen, or holds the GIL, never hears that it should."""
_CONFIRMATION_S = 10.0
"""For word that the killed are gone, which a stalled master or worker holds back."""


def end_all(client: Client, killed: Collection[ActorRef], stopped: Collection[ActorRef], why: str) -> None:
    """Returns once their resources are free, or warns. Those to be stopped run `__del__`, unless they stay busy."""

    def kill(refs: Collection[ActorRef]) -> None:
        for ref in refs:
            if ref.construction:
                ref.construction._abandon()
            client._post(ref.kill, why)

    def left_after(seconds: float, refs: Collection[ActorRef]) -> list[ActorRef]:
        deadline = time.monotonic() + seconds
        return [ref for ref in refs if not (client._closed or ref.await_end(deadline, seconds))]

    kill(killed)  # first, or a request that still waits would be granted the room that the others leave
    for ref in stopped:
        client._post(ref.stop)
    kill([ref for ref in left_after(_GRACE_S, stopped) if not ref.call_queue.is_idle])
    kill(left_after(_FAREWELL_S, stopped))
    if left := left_after(_CONFIRMATION_S, [*killed, *stopped]):
        others = f" and {len(left) - 1} more" if len(left) > 1 else ""
        notice(
            f"the cluster has not confirmed the end of {left[0].call_queue.title}{others} in "
            f"{format_duration(_CONFIRMATION_S)}, so that room may not be free yet"
        )
    client._control.downloader.wait()
