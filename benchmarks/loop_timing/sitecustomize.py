"""With this folder on `PYTHONPATH`, a master notes each callback that holds its event loop for 5 ms or more."""

import os
import sys
import time


def time_callbacks(path):
    from remote.transport.event_loop import EventLoop

    call = EventLoop._call

    def timed_call(loop, action, args):
        began = time.monotonic()
        call(loop, action, args)
        if (held_s := time.monotonic() - began) >= 0.005 and "remote.master.server" in sys.modules:
            with open(path, "a") as file:
                print(began, held_s, getattr(action, "__qualname__", "other"), file=file)

    EventLoop._call = timed_call


if "BENCHMARK_HOLDS" in os.environ:
    time_callbacks(os.environ["BENCHMARK_HOLDS"])
