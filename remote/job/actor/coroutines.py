"""Running async code in an actor that has no event loop, as a function's process has none."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Iterator
from typing import Any

from remote.job.actor.interruption import run_as_task


def step_through(generator: AsyncGenerator[Any, None]) -> Iterator[Any]:
    """Run all the steps on one event loop, since the end of a loop would close the generator."""
    import asyncio

    loop = asyncio.new_event_loop()
    try:
        while True:
            try:
                item = run_as_task(loop.run_until_complete, anext(generator))
            except StopAsyncIteration:
                return
            yield item
    finally:
        loop.run_until_complete(generator.aclose())
        loop.close()
