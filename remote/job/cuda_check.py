"""Whether a template's preloaded modules have spoiled CUDA for its jobs.

CUDA reads `CUDA_VISIBLE_DEVICES` once, when it starts, and does not survive a fork. A template sees no GPU, so after
even `torch.cuda.is_available()` in there, a job would find none and might quietly train on the CPU. The driver has no
call that tells a failed start from none, so a forked process is compared with a fresh one.
"""

from __future__ import annotations

import ctypes
import importlib
import os
import signal
import subprocess
import sys

_TIMEOUT_S = 20
_YES = b"finds a GPU"


def is_spoiled(gpus: bytes) -> bool | None:
    """Test with a job's `CUDA_VISIBLE_DEVICES`. Return None if even a fresh process fails, which proves nothing."""
    with_torch = bool(getattr(sys.modules.get("torch.version"), "cuda", None))  # torch caches its own answer.
    if _forked_finds_a_gpu(gpus, with_torch):
        return False
    command = [sys.executable, "-m", __name__, *["torch"] * with_torch]
    fresh = subprocess.run(command, env={**os.environb, b"CUDA_VISIBLE_DEVICES": gpus}, capture_output=True)
    return True if _YES in fresh.stdout else None


def _forked_finds_a_gpu(gpus: bytes, with_torch: bool) -> bool:
    """The answer comes through a pipe, since a template cannot wait for its children."""
    reader, writer = os.pipe()
    with open(reader, "rb") as answer:
        try:
            if not os.fork():
                try:
                    os.environb[b"CUDA_VISIBLE_DEVICES"] = gpus
                    _try_cuda(writer, with_torch)
                finally:
                    os._exit(0)
        finally:
            os.close(writer)
        return answer.read(len(_YES)) == _YES


def _try_cuda(answer_fd: int, with_torch: bool) -> None:
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_TIMEOUT_S)
    has_started = ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
    if has_started and (not with_torch or importlib.import_module("torch").cuda.is_available()):
        os.write(answer_fd, _YES)


if __name__ == "__main__":
    _try_cuda(1, "torch" in sys.argv[1:])
