"""What a program made in order to share it is shared with its actors."""

import copy
import multiprocessing
import subprocess
import sys
from multiprocessing.managers import SyncManager
from multiprocessing.shared_memory import SharedMemory

import numpy
import pytest

from remote.calls.pickling import shared_files, values
from remote.system import host
from tests.support.probe import Probe


@pytest.fixture(scope="module")
def run(embedded):
    return Probe().run


def test_an_actor_writes_into_a_memmap_that_has_no_name(run, tmp_path):
    array = numpy.memmap(tmp_path / "out", float, "w+", shape=4)
    (tmp_path / "out").unlink()
    back = run(lambda part: part.fill(1) or part, array[2:])
    back[0] = 2
    assert array.tolist() == [0, 0, 2, 1]


@pytest.mark.parametrize("strategy", ["file_descriptor", "file_system"])
def test_a_model_in_shared_memory_learns(run, strategy, monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(torch.multiprocessing, "_sharing_strategy", strategy)
    model = torch.nn.Linear(1, 1).share_memory()
    back = run(lambda model: model.weight.data.fill_(5), model)
    assert model.weight.item() == 5 and back.data_ptr() == model.weight.data_ptr()
    assert run(lambda: sys.modules["torch"].ones(2).share_memory_()).is_shared()


def test_a_segment_outlives_the_processes_that_attach_to_it():
    segment = SharedMemory(create=True, size=8)
    program = f"""
from multiprocessing import shared_memory
from remote.calls.pickling import shared_files, values
sent = values.load({values.dump_whole(segment)!r})
shared_files.leave_attached_segments_alone(shared_memory)
named = shared_memory.SharedMemory(name={segment.name!r})
sent.buf[0], named.buf[1] = 1, 2
shared_memory.SharedMemory(create=True, size=1).unlink()
"""
    # The tracker inherits the pipes, so this also waits for it to clean up.
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    segment.unlink()
    assert (ended.returncode, ended.stderr, bytes(segment.buf[:2])) == (0, "", b"\1\2")


@pytest.fixture(scope="module", params=[None, (host.LOOPBACK, 0)], ids=["unix", "tcp"])
def manager(request):
    with SyncManager(request.param, ctx=multiprocessing.get_context("spawn")) as manager:
        yield manager


def test_the_proxies_of_a_manager_work_and_so_do_those_inside_them(run, manager):
    queue, inner = manager.Queue(), manager.list()
    outer = manager.dict(inner=inner)

    def work(queue, outer):
        queue.put([key for key in outer])  # noqa: C416
        outer["inner"].append(1)
        return outer["inner"]

    run(work, queue, outer).append(2)
    assert (queue.get_nowait(), copy.deepcopy(inner)) == (["inner"], [1, 2])


def test_a_far_actor_takes_only_the_proxies_that_it_can_reach_by_tcp(manager, monkeypatch):
    payload = values.dump(manager.list([1]))
    monkeypatch.setattr(shared_files, "is_far", True)
    if isinstance(manager.address, tuple):
        assert values.load(*payload)[0] == 1
        monkeypatch.setattr(host, "machine_id", lambda: "another/1")
    with pytest.raises(shared_files.SharingError, match="deepcopy"):
        values.load(*payload)
