import os
from types import SimpleNamespace

import pytest

from remote.exceptions import ClusterError
from remote.protocol.records import Gpu, GpuShare, Grant
from remote.worker.machine import nvml
from remote.worker.machine.gpu_inventory import Inventory, choose
from remote.worker.machine.gpu_memory_use import GpuReading, outside_memory
from remote.worker.machine.sampler import SampledJob, Sampler
from remote.worker.options import WorkerOptions

TWELVE = Inventory([Gpu(index, f"GPU-{index:02x}ab-cdef", "A40", 48) for index in range(12)], {})


def offered(inherited=None, found=TWELVE, **options):
    return [gpu.index for gpu in choose(WorkerOptions(**options), found, inherited)[0]]


@pytest.mark.parametrize(
    ("inherited", "indices"),
    [
        (None, list(range(12))),
        ("", []),
        ("-1", []),
        ("NoDevFiles", []),
        ("4,6", [4, 6]),
        ("11, 10", [11, 10]),
        ("GPU-0aab-cdef,GPU-03", [10, 3]),
        ("2,99,3", [2]),
        ("GPU-0", []),
    ],
)
def test_an_inherited_list_is_read_as_cuda_reads_it(inherited, indices):
    assert offered(inherited, gpu_num="all") == indices


def test_an_inherited_index_does_not_count_a_gpu_that_is_hidden():
    found = Inventory([Gpu(0, "", "", 1), *TWELVE.gpus[1:]], {0: "cannot be read"})
    assert offered("0,2", found, gpu_num="all") == [1, 3]


def test_a_count_takes_the_first_visible_gpus():
    assert offered("7,5,3", gpu_num=2) == [7, 5]


def test_gpus_are_named_by_index_or_by_the_start_of_their_uuid():
    assert offered(gpu_ids=("10", "gpu-0BAB")) == [10, 11]


@pytest.mark.parametrize(
    ("inherited", "options", "message"),
    [
        (None, {"gpu_ids": ("0", "GPU-00ab")}, "names a GPU twice"),
        (None, {"gpu_ids": ("12",)}, "no GPU 12 .* are: 0, 1, 2"),
        (None, {"gpu_ids": ("²",)}, "no GPU ²"),
        (None, {"gpu_ids": ("GPU-0",)}, "no GPU GPU-0 "),
        ("4,6", {"gpu_ids": ("0",)}, "not in this shell's CUDA_VISIBLE_DEVICES"),
        ("4,6", {"gpu_num": 3}, "but 2 can be used here. CUDA_VISIBLE_DEVICES is '4,6'"),
        ("", {"gpu_num": "all", "gpu_required": True}, "but none can be used here. CUDA_VISIBLE_DEVICES is ''"),
    ],
)
def test_asking_for_what_is_not_there_is_refused(inherited, options, message):
    with pytest.raises(ClusterError, match=message):
        offered(inherited, **options)


def test_an_unusable_gpu_is_passed_over():
    assert offered(found=Inventory(TWELVE.gpus, {0: "is in MIG mode"}), gpu_num=2) == [1, 2]


@pytest.mark.parametrize(
    ("used", "processes", "booked", "before", "outside"),
    [
        pytest.param(20, {7: 20}, 0, 0, 20, id="no job of ours"),
        pytest.param(30, {7: 20, 1: 10}, 24, 0, 20, id="ours is told apart"),
        pytest.param(40, {1: 40}, 24, 0, 0, id="ours exceeds its booking"),
        pytest.param(30, {7: None, 1: None}, 24, 20, 20, id="no sizes"),
        pytest.param(10, {900: 10}, 24, 0, 0, id="the host's pids, within the booking"),
        pytest.param(30, {900: 10, 901: 20}, 24, 0, 6, id="the host's pids, beyond the booking"),
        pytest.param(5, {900: 5}, 24, 20, 5, id="the outsider has shrunk"),
        pytest.param(None, {}, 0, 20, 20, id="no reading"),
    ],
)
def test_memory_held_outside_the_cluster(used, processes, booked, before, outside):
    assert outside_memory(GpuReading(used, None, None, processes), {1}, booked, before) == outside


@pytest.mark.parametrize(("contained", "outside"), [(True, 0), (False, 10)])
def test_a_containers_memory_beside_an_actors_is_not_also_an_outsiders(monkeypatch, contained, outside):
    gpu, gpu_sharing = TWELVE.gpus[0], SimpleNamespace(watch=lambda *_: None, update_process_groups=lambda *_: None)
    monkeypatch.setattr(nvml, "read", lambda _: GpuReading(15, None, None, {os.getpid(): 5, -1: 10}))
    grant = Grant("w", gpus=(GpuShare(gpu.uuid, 1, 12),))
    subjects = [SampledJob("actor", os.getppid(), grant, print), SampledJob("other", -2, grant, print, contained)]
    assert Sampler([gpu], list, gpu_sharing, print).load(subjects).gpus[0].outside == outside
