"""GPUs on a machine that has none: builds the stand-in NVML library in nvml.c, and tells it what to answer.

gpus = Gpus(tmp_path / "gpus", [FakeGpu(), FakeGpu(model="Tesla T4", gib=16)])
machine = machines("machine", env=gpus.env)
"""

import functools
import shutil
import subprocess
import tempfile
import uuid
from dataclasses import dataclass, field, replace
from pathlib import Path
from unittest import SkipTest

GIB = 1 << 30
NOT_SUPPORTED, NO_PERMISSION, DRIVER_NOT_LOADED, GPU_IS_LOST = 3, 4, 9, 15
PROHIBITED, EXCLUSIVE_PROCESS = 2, 3
_NOT_AVAILABLE = 2**64 - 1


@dataclass
class FakeGpu:
    model: str = "NVIDIA A40"
    gib: int = 48
    mig: bool = False
    processes: dict = field(default_factory=dict)
    """GiB by pid."""
    sizes_hidden: bool = False
    """The driver does not say how much each process holds."""
    reserved_gib: int = 0
    compute_mode: int = 0
    failing: dict = field(default_factory=dict)
    """NVML's error by query: a key of `answers`."""
    uuid: str = ""

    def answers(self):
        total, used, reserved = self.gib * GIB, sum(self.processes.values()) * GIB, self.reserved_gib * GIB
        sizes = {pid: _NOT_AVAILABLE if self.sizes_hidden else gib * GIB for pid, gib in self.processes.items()}
        return {
            "handle": 0,
            "uuid": self.uuid,
            "model": self.model,
            "mig": int(self.mig),
            "memory": f"{total} {used + reserved}",
            "memory_v2": f"{total} {used} {reserved}",
            "utilisation": 37,
            "temperature": 61,
            "temperature_v": 61,
            "compute_mode": self.compute_mode,
            "processes": "\n".join(f"{pid} {size}" for pid, size in sizes.items()),
        } | {query: f"!{error}" for query, error in self.failing.items()}


@functools.cache
def _library():
    if not shutil.which("cc"):
        raise SkipTest("the stand-in for NVML needs a C compiler")
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, "nvml.so")
        subprocess.run(["cc", "-shared", "-fPIC", "-o", built, Path(__file__).with_name("nvml.c")], check=True)
        return built.read_bytes()


class Gpus:
    """One machine's GPUs. Processes that are started with `env` see them."""

    def __init__(self, folder, gpus, driver_error=None):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True)
        (self.folder / "libnvidia-ml.so.1").write_bytes(_library())
        self.env = {"LD_LIBRARY_PATH": str(self.folder), "STAND_IN_GPUS": str(self.folder)}
        self.gpus = list(gpus)
        self._write("-1.count", f"!{driver_error}" if driver_error else len(self.gpus))
        for index in range(len(self.gpus)):
            self.change(index, uuid=f"GPU-{uuid.uuid5(uuid.NAMESPACE_OID, f'{self.folder.name}/{index}')}")

    def add_cuda(self):
        (self.folder / "libcuda.so.1").write_bytes(_library())

    def change(self, index, **changes):
        self.gpus[index] = replace(self.gpus[index], **changes)
        for query, answer in self.gpus[index].answers().items():
            self._write(f"{index}.{query}", answer)

    def _write(self, name, answer):
        draft = self.folder / "draft"
        draft.write_text(str(answer), errors="surrogateescape")
        draft.replace(self.folder / name)
