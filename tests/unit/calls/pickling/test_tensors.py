import pickle
import random

import numpy
import pytest

from remote.calls.pickling import arrays, shared_files, values
from tests.support.round_trip import carried


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


LAYOUTS = {
    "channels last": lambda torch: torch.arange(384.0).reshape(2, 3, 8, 8).to(memory_format=torch.channels_last),
    "transposed": lambda torch: torch.arange(60_000).reshape(200, 300).T,
    "every other": lambda torch: torch.arange(60_000)[1::2],
    "expanded": lambda torch: torch.arange(1000.0).expand(10_000, 1000),
    "windows": lambda torch: torch.arange(1000.0).unfold(0, 500, 1),
    "negated": lambda torch: (torch.arange(6) * 1j).conj().imag,
    "empty": lambda torch: torch.ones(50, 3)[:0].T,
}


@pytest.mark.parametrize("make", LAYOUTS.values(), ids=LAYOUTS)
def test_a_tensor_keeps_its_strides_and_takes_no_more_room(torch, make):
    got, size = carried(sent := make(torch))
    assert got.stride() == sent.stride() and torch.equal(got, sent)
    assert size < sent.untyped_storage().nbytes() + 500


@pytest.mark.parametrize("dtype", ["bool", "bfloat16", "complex128"])
def test_a_sparse_view_is_packed_in_the_same_order_of_dimensions(torch, dtype):
    parent = (torch.arange(600_000) % 7).to(getattr(torch, dtype)).reshape(20, 30, 1000)
    got, size = carried(sent := parent[:, :, 5].T.expand(9, 30, 20))
    assert torch.equal(got, sent) and got.stride() == (0, 1, 30) and size < 600 * sent.element_size() + 500


def test_a_tensor_can_be_resized_on_both_sides(torch):
    got, _ = carried(sent := torch.ones(100_000))
    assert got.resize_(200_000)[99_999] == sent.resize_(200_000)[99_999] == 1


def test_views_overlap_just_as_they_did(torch):
    rng = random.Random(0)

    def cut():
        start = rng.randrange(200)
        return rng.choice([start, slice(None), slice(start, start + rng.randint(1, 40), rng.randint(1, 3))])

    for _ in range(150):
        parent = torch.arange(40_000, dtype=torch.int32).reshape(200, 200)
        sent = [parent[cut(), cut()] for _ in range(rng.randint(2, 4))]
        got, _ = carried(sent)
        for views in (sent, got):
            for number, view in enumerate(views):
                view += 100_000 << number
        assert all(map(torch.equal, sent, got))


def test_views_of_different_types_stay_aliased(torch):
    parent = torch.zeros(4)
    (raw, last), _ = carried((parent.view(torch.uint8)[3:], parent[3:]))
    raw.fill_(255)
    assert last.isnan().all()


def test_views_that_do_not_touch_leave_their_parent(torch):
    parent = torch.zeros(1000, 1000)
    assert carried([parent[0], parent[-1], parent[0, :5]])[1] < 10_000
    assert carried([parent[:, 0], parent[:, 1], parent[:, 0]])[1] < 10_000


def test_rows_arrive_in_one_storage(torch):
    rows, _ = carried(list(torch.arange(4000).reshape(2000, 2)))
    assert len({row.untyped_storage().data_ptr() for row in rows}) == 1 and rows[-1].tolist() == [3998, 3999]


def test_gradients_attributes_and_subclasses_travel(torch):
    class Image(torch.Tensor):
        pass

    weight = torch.nn.Parameter(torch.ones(2))
    weight.grad, weight.group = torch.full((2,), 3.0), "decayed"
    (weight, image), size = carried((weight, torch.ones(100_000)[:2].as_subclass(Image)))
    assert (weight.grad.tolist(), weight.group, type(image)) == ([3, 3], "decayed", Image) and size < 5000


def test_an_unchanged_value_is_dumped_alike(torch):
    parent = torch.arange(100_000.0).reshape(100, 1000)
    value = parent[:50], parent[25:], parent.clone()[:, 3], torch.ones(0), torch.ones(2).share_memory_(), object()
    first, second = values.dump(value), values.dump(value)
    assert first == second and first[1]


def test_a_tensor_stored_by_an_earlier_version_loads(torch):
    class Stored:
        def __reduce__(self):
            return arrays._load_tensor, (b"\1\2", torch.uint8, (2,), False, False, {})

    assert values.load(pickle.dumps(Stored())).tolist() == [1, 2]


def test_a_shared_tensor_stays_shared_without_its_gradient(torch):
    sent = torch.nn.Parameter(torch.zeros(4)).share_memory_()
    sent.grad = torch.ones(4)
    (got, array), _ = carried((sent, sent.detach().numpy()[2:]))
    got.data[0], array[0] = 1, 2
    assert sent.tolist() == [1, 0, 2, 0] and got.grad is None
    assert not values.load(*values.dump(sent, values.CopyingPickler)).is_shared()


def test_a_tensor_over_a_memmap_stays_shared(torch, tmp_path):
    array = numpy.memmap(tmp_path / "data", "f4", "w+", shape=5000)
    carried(torch.from_numpy(array[4000:])[1:])[0].fill_(1)
    assert array.sum() == 999 and array[-1] == 1


def test_a_far_actor_neither_sends_nor_takes_a_shared_tensor(torch, monkeypatch):
    payload = values.dump(sent := torch.zeros(1).share_memory_())
    monkeypatch.setattr(shared_files, "is_far", True)
    for attempt in (lambda: values.load(*payload), lambda: values.dump(sent)):
        with pytest.raises(shared_files.SharingError, match="clone"):
            attempt()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_batch_of_a_data_loader_is_copied(torch):
    [batch] = torch.utils.data.DataLoader(torch.zeros(4), 4, num_workers=1, multiprocessing_context="fork")
    (got, array), _ = carried((batch, batch.numpy()))
    got += 1
    array += 1
    assert batch.is_shared() and not batch.any()
