"""From the same start, the example finds scikit-learn's centres, however the data is split and whoever dies."""

import contextlib
import ctypes
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import remote
from remote.parallel import grants, shutdown
from tests.support.faults import frozen, kill, running, until_workers
from tests.support.kmeans import EXAMPLE, check_against_lloyd, cluster_digits, digits, example, lloyd, write_digits

# Just enough of CUDA to run a kernel's threads one after another.
LAUNCHER = """
#define __global__
static struct { unsigned x; } blockIdx, blockDim, threadIdx;
static void atomicAdd(double* sum, double value) { *sum += value; }
%s
extern "C" void launch(
    long long blocks, long long threads, double* a, double* b, double* c, long long d, long long e, long long f)
{
    blockDim.x = threads;
    for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++)
        for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++) assign(a, b, c, d, e, f);
}
"""


@pytest.fixture(scope="module")
def laptop(tmp_path_factory):
    with (
        running(tmp_path_factory.mktemp("kmeans"), "--cpu_num", 2) as machine,
        remote.connect(machine.address, token=machine.token()),
    ):
        yield machine


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return write_digits(tmp_path_factory.mktemp("files") / "digits")


@pytest.mark.parametrize("shards", [1, 3, 8])
@pytest.mark.parametrize("source", ["array", "parquet"])
def test_it_gives_scikit_learns_centres_on_two_cpus(laptop, files, source, shards):
    check_against_lloyd(cluster_digits(example.Shard, digits() if source == "array" else files, shards))


@pytest.mark.parametrize(("source", "shards"), [("array", 8), ("parquet", 3)])
def test_a_worker_killed_in_mid_run_changes_nothing_though_its_room_is_gone(laptop, files, source, shards, capsys):
    first = {worker["pid"] for worker in until_workers(laptop, 1)}
    laptop.xparl("connect", "--address", laptop.address, "--cpu_num", 1)
    (victim,) = {worker["pid"] for worker in until_workers(laptop, 2)} - first
    rounds = []

    def move(centres, totals):
        rounds.append(totals[:, -2].sum())
        if len(rounds) == 3:
            kill(psutil.Process(victim))
        return example.move(centres, totals)

    check_against_lloyd(cluster_digits(example.Shard, digits() if source == "array" else files, shards, move))
    assert set(rounds) == {len(digits())}
    assert "iterate lost shard" in capsys.readouterr().err


def test_a_shard_lost_while_the_master_is_stalled_moves_in_with_the_others(laptop, monkeypatch):
    rounds = []

    def move(centres, totals):
        rounds.append(totals)
        if len(rounds) == 2:
            victim = next(job["pid"] for job in laptop.status()["jobs"] if job["state"] == "running")
            monkeypatch.setattr(grants, "_MASTER_S", 0.2)
            monkeypatch.setattr(shutdown, "_CONFIRMATION_S", 0.2)
            stall.enter_context(frozen(*laptop.daemons("master")))
            kill(psutil.Process(victim))
        elif len(rounds) == 3:
            stall.close()
        return example.move(centres, totals)

    with contextlib.ExitStack() as stall:
        check_against_lloyd(cluster_digits(example.Shard, digits(), 2, move))
    laptop.until_all_free()


def test_the_program_reads_a_relative_folder_and_saves_the_centres(laptop, files):
    shutil.copytree(files, laptop.project / "digits")
    result = laptop.python(shutil.copy(EXAMPLE, laptop.project), "--parquet", "digits", "--output", "centres.npy")
    assert f"Converged after {lloyd().n_iter_} rounds, with inertia {lloyd().inertia_:.1f}" in result.stdout
    np.testing.assert_allclose(np.load(laptop.project / "centres.npy"), lloyd().cluster_centers_, atol=1e-9)


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
@pytest.mark.parametrize("rows", [0, 1797])
def test_the_cuda_kernel_agrees_with_numpy_when_run_on_the_cpu(rows, tmp_path, monkeypatch):
    def raw_kernel(code, name):
        command = ["c++", "-shared", "-fPIC", "-x", "c++", "-o", tmp_path / f"{name}.so", "-"]
        subprocess.run(command, input=LAUNCHER % code, text=True, check=True)
        launch = ctypes.CDLL(str(tmp_path / f"{name}.so")).launch
        pointer, number = np.ctypeslib.ndpointer(np.float64, flags="C"), ctypes.c_longlong
        launch.argtypes = [number] * 2 + [pointer] * 3 + [number] * 3
        return lambda grid, block, arguments: launch(*grid, *block, *arguments)

    cupy = SimpleNamespace(asarray=np.array, zeros=np.zeros, asnumpy=np.array, RawKernel=raw_kernel)
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    part, centres = np.asfortranarray(digits()[:rows], np.float32), np.asfortranarray(digits()[:10] + 0.25)
    on_cpu = example.Shard(part).step(centres)
    np.testing.assert_allclose(example.CudaShard._original(part).step(centres), on_cpu)
    assert on_cpu[:, -2].sum() == rows
