import contextvars
import gc
import mmap
from multiprocessing.shared_memory import ShareableList, SharedMemory

import msgspec
import numpy
import pytest

from remote.calls.pickling import shared_files, values
from remote.system import host, same_file
from tests.support.round_trip import CallPickler, carried

VIEWS = {
    "whole": lambda array: array,
    "rows": lambda array: array[100:],
    "backwards": lambda array: array[::-1, ::2],
    "transposed": lambda array: array.T,
    "plain": lambda array: numpy.asarray(array)[5:][5:],
    "restrided": lambda array: numpy.lib.stride_tricks.as_strided(array, (200, 100), (1600, 8)),
    "masked": lambda array: numpy.ma.masked_array(array, mask=False),
}
each_view = pytest.mark.parametrize("cut", VIEWS.values(), ids=VIEWS)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "data").write_bytes(bytes(5000) + numpy.arange(40_000.0).tobytes())
    return tmp_path / "data"


def mapped(path, mode):
    return numpy.memmap(path, float, mode, offset=5000, shape=(200, 200))


def elsewhere(monkeypatch, path):
    """From now on this is another machine, where the path leads to another file."""
    monkeypatch.setattr(host, "boot_id", lambda: "another")
    (other := path.with_suffix(".new")).write_bytes(bytes(path.stat().st_size))
    other.replace(path)


def load_asking(payload, ask):
    context = contextvars.copy_context()
    context.run(shared_files.ask_sender.set, ask)
    return context.run(values.load, *payload)


@each_view
def test_a_view_of_a_writable_memmap_stays_shared(path, cut):
    got, size = carried(sent := cut(mapped(path, "r+")))
    assert type(got) is type(sent) and numpy.array_equal(got, sent) and size < 1000 + numpy.ma.getmask(sent).nbytes
    got[...] = -1
    assert (sent == -1).all()


def test_a_memmap_is_found_though_another_file_has_taken_its_name(path):
    sent = mapped(path, "r+")
    path.unlink()
    path.write_bytes(bytes(400_000))
    got, _ = carried(sent)
    got[0, 0] = 7
    got.flush()
    assert sent[0, 0] == 7 and not any(path.read_bytes())


def test_a_result_outlives_the_function_that_made_it(path):
    body = values.dump(mapped(path, "r+"))[0]
    path.unlink()
    gc.collect()
    assert values.load(body)[0, 1] == 1


def test_private_mappings_are_copied(path):
    with path.open("rb") as file:
        private = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE)
    for sent in (mapped(path, "c"), numpy.frombuffer(private), numpy.frombuffer(mmap.mmap(-1, 80))):
        sent[0] = 5
        got, _ = carried(sent, CallPickler)
        got[0] += 1
        assert (got[0] == 6).all() and (sent[0] == 5).all()


def test_a_copy_can_be_asked_for(path):
    values.load(*values.dump(sent := numpy.asarray(mapped(path, "r+"))[:2], values.CopyingPickler)).fill(0)
    values.load(values.dump_checkpoint(sent)[0]).fill(0)
    assert sent.any()


def test_another_machine_refuses_a_writable_memmap(path, monkeypatch):
    payload = values.dump(mapped(path, "r+"))
    elsewhere(monkeypatch, path)
    shared_files._attached.clear()
    with pytest.raises(shared_files.SharingError, match=r"another machine.*numpy\.array"):
        values.load(*payload)


@pytest.fixture
def segment():
    segment = SharedMemory(create=True, size=80)
    yield segment
    segment.close()
    segment.unlink()


def test_a_far_actor_neither_sends_nor_takes_writable_memory(path, segment, monkeypatch):
    for sent in (mapped(path, "r+"), segment):
        monkeypatch.setattr(shared_files, "is_far", False)
        payload = values.dump(sent)
        monkeypatch.setattr(shared_files, "is_far", True)
        with pytest.raises(shared_files.SharingError, match="Send a copy"):
            values.load(*payload)
        with pytest.raises(shared_files.SharingError, match="Send a copy"):
            values.dump(sent)


def test_a_segment_and_arrays_over_it_stay_shared(segment):
    arrays = numpy.ndarray(8, "u1", segment.buf, 8), numpy.frombuffer(segment.buf, "u1")[16:]
    (got, first, second), _ = carried((segment, *arrays))
    got.buf[0], first[0], second[0] = 1, 2, 3
    assert (got.name, got.size, bytes(segment.buf[:17:8])) == (segment.name, 80, b"\1\2\3")


def test_a_shareable_list_stays_shared_and_its_receiver_may_unlink_it():
    got, _ = carried(sent := ShareableList([1, "a"]))
    got[0] = 2
    got.shm.unlink()
    assert list(sent) == [2, "a"]
    with pytest.raises(FileNotFoundError):
        SharedMemory(sent.shm.name)


@each_view
@pytest.mark.parametrize("sees_it", [True, False], ids=["mapped", "fetched"])
def test_a_read_only_memmap_arrives_writable_and_private(path, cut, sees_it, monkeypatch):
    payload = values.dump(sent := cut(mapped(path, "r")), CallPickler)
    assert len(payload[0]) < 1000 + numpy.ma.getmask(sent).nbytes and not payload[1]
    if not sees_it:
        elsewhere(monkeypatch, path)
    answers = []
    got = load_asking(payload, lambda request: answers.append(bytes(shared_files.read_mapped(request))) or answers[0])
    assert (
        type(got) is type(sent) and numpy.array_equal(got, sent) and got.flags.f_contiguous == sent.flags.f_contiguous
    )
    assert list(map(len, answers)) == ([] if sees_it else [sent.nbytes])
    got[...] = -1
    assert (sent >= 0).all() and (carried(got)[0] == -1).all()


def test_a_network_disk_is_known_by_inode_size_and_time(path):
    file = same_file.File.at(str(path))._replace(boot_id="another", device=0)
    size, changed = same_file.File.at(str(path)).stamp()
    assert file.open(0) is None and file.open(0, (size, changed + 1)) is None
    with open(file.open(0, (size, changed)), "rb") as opened:
        assert len(opened.read()) == size


def test_only_what_was_sent_can_be_read(path, monkeypatch):
    payload = values.dump(mapped(path, "r"), CallPickler)
    elsewhere(monkeypatch, path)
    requests = []
    load_asking(payload, lambda request: requests.append(request) or shared_files.read_mapped(request))
    token, offset, shape, strides, itemsize = msgspec.msgpack.decode(requests[0])
    for request in (
        ["0" * 32, offset, shape, strides, itemsize],
        [token, offset + 1, shape, strides, itemsize],
        [token, offset, shape, [-1600, 8], itemsize],
        [token, offset, [-1, 200], strides, itemsize],
        "nonsense",
    ):
        with pytest.raises(ValueError, match="memmap"):
            shared_files.read_mapped(msgspec.msgpack.encode(request))
