"""The file in which a high job's processes count their steps for the worker, and the hook on PyTorch's optimizers."""

import functools
import importlib.util
import mmap
import os
import struct
import sys
import time
from typing import Any

VARIABLE = "XPARL_JOB_STEPS"
SIZE = 4096

SPANS = struct.Struct("=5d")
"""At the start. An actor's calls, its time in calls at the last one's end and at the last change between busy and
idle, the moment of that change, and whether it is now busy."""
WAKE_WANTED, WORKS_BETWEEN_CALLS = 48, 49
"""The places of two flags."""
COUNTER = struct.Struct("=4d")
"""Steps, the work in them, and the latest one's moment: on the monotonic clock, and in the actor's time in calls."""
REPORTED, OPTIMIZER = 64, 2048
"""Where the counters of each kind start."""
COUNTERS = 61
"""Of each kind. A process uses the one for its pid, so that processes seldom share one."""

_OPTIMIZERS = "torch.optim.optimizer"


@functools.lru_cache(maxsize=1)
def page() -> "mmap.mmap | None":
    """None outside a high job."""
    try:
        with open(os.environ[VARIABLE], "r+b") as file:
            return mmap.mmap(file.fileno(), SIZE)
    except (KeyError, OSError):
        return None


def count(kind: int, work: float) -> None:
    memory = page()
    if memory is not None:
        now, place = time.monotonic(), kind + os.getpid() % COUNTERS * COUNTER.size
        _, _, busy_s, changed_at, busy = SPANS.unpack_from(memory)
        if not busy:
            memory[WORKS_BETWEEN_CALLS] = 1
        steps, done, _, _ = COUNTER.unpack_from(memory, place)
        memory[place : place + COUNTER.size] = COUNTER.pack(steps + 1, done + work, now, busy_s + now - changed_at)


def watch_optimizers() -> None:
    """Count each optimizer step, from now or from when PyTorch is imported. This never imports it."""
    if _OPTIMIZERS in sys.modules:
        _hook(sys.modules[_OPTIMIZERS])
    else:
        sys.meta_path.insert(0, _Finder())


def _hook(optimizers: Any) -> None:
    def after_step(*_: object) -> None:
        # Traced by torch.compile, the counting would break the user's graph.
        if not (hasattr(torch, "compiler") and getattr(torch.compiler, "is_compiling", bool)()):
            count(OPTIMIZER, 1)

    torch = sys.modules["torch"]
    if hasattr(optimizers, "register_optimizer_step_post_hook"):  # from PyTorch 2.0 on
        optimizers.register_optimizer_step_post_hook(after_step)


class _Finder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if name != _OPTIMIZERS:
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        if spec:
            execute = spec.loader.exec_module

            def execute_and_hook(module: Any) -> None:
                execute(module)
                _hook(module)

            spec.loader.exec_module = execute_and_hook
        return spec
