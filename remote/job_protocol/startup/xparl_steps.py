"""Counts a high job's steps in a file that its worker reads. PyTorch's optimizer steps are counted by a hook."""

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
"""The file starts with an actor's number of calls, its time in calls when the last one ended, its time in calls at the
last change between busy and idle, the moment of that change, and whether it is busy now.
"""
WAKE_WANTED, WORKS_BETWEEN_CALLS = 48, 49
"""The offsets of two flags."""
COUNTER = struct.Struct("=4d")
"""A number of steps, the work in them, and the last one's time on the monotonic clock and in the time in calls."""
REPORTED, OPTIMIZER = 64, 2048
"""The offset of the counters of each kind of step."""
COUNTERS = 61
"""The number of counters of each kind. A process picks one by its pid, so that processes seldom share one."""

_OPTIMIZERS = "torch.optim.optimizer"


@functools.lru_cache(maxsize=1)
def page() -> "mmap.mmap | None":
    """Return the mapped file, or None outside a high job."""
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
    """Count each optimizer step, from now or from when PyTorch is imported. This never imports PyTorch itself."""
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
    if hasattr(optimizers, "register_optimizer_step_post_hook"):  # PyTorch has this from version 2.0 on.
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
