"""Needs an NVIDIA GPU and CuPy. tests/integration/examples/test_kmeans.py runs the same kernel on the CPU."""

import shutil

import numpy as np
import pytest

import remote
from tests.support.kmeans import check_against_lloyd, cluster_digits, digits, example, write_digits

cupy = pytest.importorskip("cupy")
has_gpu = shutil.which("nvidia-smi") and cupy.is_available()  # which raises where there is no driver
pytestmark = pytest.mark.skipif(not has_gpu, reason="needs a GPU that CuPy can use")


@pytest.fixture(scope="module", autouse=True)
def _one_gpu():
    with remote.connect(cpu_num=1, gpu_num=1):
        yield


@pytest.mark.parametrize("shards", [1, 3, 8])
@pytest.mark.parametrize("source", ["array", "parquet"])
def test_the_kernel_gives_scikit_learns_centres(source, shards, tmp_path):
    data = digits() if source == "array" else write_digits(tmp_path / "digits")
    check_against_lloyd(cluster_digits(example.CudaShard, data, shards))


def test_the_kernel_agrees_with_numpy_when_some_shards_are_empty():
    on_gpu, on_cpu = (cluster_digits(shard, digits()[20:25], 8) for shard in (example.CudaShard, example.Shard))
    np.testing.assert_allclose(on_gpu.state, on_cpu.state)
    np.testing.assert_allclose(on_gpu.total, on_cpu.total)
