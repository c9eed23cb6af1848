import dataclasses
import errno
import sys

import numpy
import pyarrow
import pytest

from remote.calls.pickling import values
from tests.support.round_trip import carried


def read_only(array):
    array.flags.writeable = False
    return array


ARRAYS = {
    "plain": lambda n: numpy.arange(n * 4.0).reshape(n, 4),
    "fortran": lambda n: numpy.asfortranarray(numpy.arange(n * 4).reshape(n, 4)),
    "strided": lambda n: numpy.arange(n * 8).reshape(n, 8)[::-1, ::2],
    "every other": lambda n: numpy.arange(n * 2)[::2],
    "reversed": lambda n: numpy.arange(n)[::-1],
    "column": lambda n: numpy.arange(n * 4).reshape(n, 4)[:, 1:2],
    "one of many": lambda n: numpy.arange(n * 4)[:: n * 4],
    "transposed": lambda n: numpy.arange(n * 6).reshape(n, 2, 3).transpose(1, 0, 2),
    "broadcast": lambda n: numpy.broadcast_to(numpy.float32(7), (n, 2)),
    "read-only": lambda n: read_only(numpy.arange(n)),
    "of bytes": lambda n: numpy.frombuffer(b"ab" * n, "u1"),
    "datetime": lambda n: numpy.arange(n).astype("datetime64[ms]"),
    "timedelta": lambda n: numpy.arange(n).astype("timedelta64[D]"),
    "structured": lambda n: numpy.ones(n, numpy.dtype([("a", "u1"), ("b", "f8", 2)], align=True)),
    "some fields": lambda n: numpy.ones(n, [("a", "u1"), ("b", "f8"), ("c", "i2")])[["a", "c"]],
    "big-endian": lambda n: numpy.arange(n, dtype=">i4"),
    "text": lambda n: numpy.array(["é", "abc"] * n),
    "objects": lambda n: read_only(numpy.array([None, "a"] * n)),
    "no dimensions": lambda n: numpy.array(1.5),
    "empty": lambda n: numpy.empty((0, n)),
    "records": lambda n: read_only(numpy.ones(n, [("a", "f8")]).view(numpy.recarray)),
    "masked": lambda n: numpy.ma.masked_less(numpy.arange(n), 2),
}


@pytest.mark.parametrize("n", [3, 100_000])
@pytest.mark.parametrize("make", ARRAYS.values(), ids=ARRAYS)
def test_an_array_arrives_equal_writable_and_private(make, n):
    sent = make(n)
    got, _ = carried(sent)
    assert (type(got), got.dtype, got.shape) == (type(sent), sent.dtype, sent.shape)
    assert numpy.array_equal(got, sent) and numpy.array_equal(numpy.ma.getmask(got), numpy.ma.getmask(sent))
    assert got.flags.writeable and got.flags.aligned and not numpy.shares_memory(got, sent)


def test_a_mapped_file_arrives_as_a_writable_array(tmp_path):
    numpy.save(tmp_path / "data.npy", numpy.arange(100_000))
    got, _ = carried(numpy.load(tmp_path / "data.npy", mmap_mode="r"))
    got += 1
    assert got[-1] == 100_000


def test_a_large_array_is_not_copied_to_be_sent_and_a_view_leaves_its_parent():
    array = numpy.zeros(1_000_000)
    body, [buffer] = values.dump(array)
    assert len(body) < 500 and numpy.shares_memory(buffer, array)
    assert carried(array[:10])[1] < 500


def test_an_array_that_appears_twice_stays_one_and_equal_ones_stay_apart():
    first, second = read_only(numpy.zeros(1, "u1")), read_only(numpy.zeros(1, "u1"))
    (a, b, c), _ = carried([first, first, second])
    a += 1
    assert (b[0], c[0]) == (1, 0)


TABLE = pyarrow.table(
    {
        "n": numpy.arange(100_000),
        "text": [str(n) for n in range(100_000)],
        "lists": [[n, None] for n in range(100_000)],
        "kind": pyarrow.array(["a", "b"] * 50_000).dictionary_encode(),
    },
    metadata={"source": "test"},
)


@pytest.mark.parametrize("rows", [1, 10, 100_000])
@pytest.mark.parametrize(
    "whole", [TABLE, TABLE.to_batches()[0], TABLE["text"], TABLE["lists"].chunk(0)], ids=lambda x: type(x).__name__
)
def test_arrow_data_arrives_equal_and_a_slice_leaves_its_parent(whole, rows):
    sent = whole.slice(7, rows)
    got, size = carried(sent)
    assert type(got) is type(sent) and got.equals(sent) and size < sent.nbytes * 1.2 + 5000
    assert not hasattr(sent, "schema") or got.schema.metadata == {b"source": b"test"}


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


TENSORS = {
    "bfloat16": lambda torch, n: torch.arange(n).to(torch.bfloat16),
    "bool": lambda torch, n: torch.arange(n) % 2 == 0,
    "transposed": lambda torch, n: torch.arange(n * 2.0).reshape(n, 2).T,
    "strided": lambda torch, n: torch.arange(n * 2)[1::2],
    "expanded": lambda torch, n: torch.ones(1).expand(n),
    "conjugate": lambda torch, n: (torch.arange(n) * 1j).conj(),
    "leaf": lambda torch, n: torch.ones(n, requires_grad=True),
    "computed": lambda torch, n: torch.ones(n, requires_grad=True) * 2,
    "parameter": lambda torch, n: torch.nn.Parameter(torch.ones(n), requires_grad=False),
    "scalar": lambda torch, n: torch.tensor(2.5),
    "empty": lambda torch, n: torch.ones(0, n),
    "empty and computed": lambda torch, n: torch.ones(n, requires_grad=True)[:0] * 2,
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("n", [3, 100_000])
@pytest.mark.parametrize("make", TENSORS.values(), ids=TENSORS)
def test_a_tensor_arrives_equal_writable_and_private(torch, make, n):
    sent = make(torch, n)
    got, _ = carried(sent)
    assert (type(got), got.dtype, got.requires_grad, got.is_leaf) == (type(sent), sent.dtype, sent.requires_grad, True)
    assert torch.equal(got, sent)
    got.detach().zero_()
    assert torch.equal(sent, make(torch, n))


def test_a_view_of_a_tensor_leaves_its_storage(torch):
    assert max(carried(torch.zeros(1_000_000)[:rows])[1] for rows in (0, 10)) < 1000


def test_a_model_and_its_optimizer_still_train_together(torch):
    model = torch.nn.Linear(2, 1)
    (model, optimizer), _ = carried((model, torch.optim.SGD(model.parameters(), lr=1)))
    before = model.bias.item()
    model(torch.ones(2)).backward()
    optimizer.step()
    assert model.bias.item() == pytest.approx(before - 1)


def test_a_class_that_comes_home_is_not_overwritten():
    class Local:
        def version(self):
            return 1

    body, _ = values.dump(Local())
    Local.version = lambda self: 2
    assert type(got := values.load(body)) is Local and got.version() == 2


def test_what_a_pickler_needs_comes_with_the_buffers():
    class Needy(values.Pickler):
        def reducer_override(self, value):
            self.needs = "a script"
            return super().reducer_override(value)

    _, buffers = values.dump_arguments((range(3), numpy.zeros(100_000)), {}, Needy)
    assert (buffers.needs, buffers.pins, len(buffers)) == ("a script", [], 1)
    assert not isinstance(values.dump(range(3))[1], values.Attached)


class Diverged(Exception):
    def __init__(self, step, *, loss):
        super().__init__(f"{loss} at {step}")
        self.step, self.itself = step, self


class Reworded(ValueError):
    def __init__(self, name):
        super().__init__(f"no such thing as {name}")


class Missing(FileNotFoundError):
    def __init__(self, path):
        super().__init__(errno.ENOENT, "no checkpoint", path)


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    step: int


class Reduced(Exception):
    def __init__(self, text):
        super().__init__(text)

    def __reduce__(self):
        return Reduced, ("in its own way",)


@pytest.mark.parametrize("sent", [Diverged(5, loss=9), Reworded("x"), Missing("a.pt"), Frozen(step=3)], ids=repr)
def test_an_exception_is_a_value_whatever_its_constructor_takes(sent):
    got, _ = carried(sent)
    assert (type(got), got.args, str(got)) == (type(sent), sent.args, str(sent))
    assert vars(got) == {name: got if value is sent else value for name, value in vars(sent).items()}


def test_an_exception_may_pickle_in_its_own_way():
    assert str(carried(Reduced("plain"))[0]) == "in its own way"


@pytest.mark.skipif(sys.version_info < (3, 11), reason="exception groups came with Python 3.11")
def test_a_group_of_exceptions_with_a_constructor_of_its_own():
    class Failures(ExceptionGroup):  # noqa: F821
        def __new__(cls, errors, code):
            return super().__new__(cls, f"code {code}", errors)

    got, _ = carried(Failures([Reworded("x")], 7))
    assert (got.message, str(got.exceptions[0])) == ("code 7", "no such thing as x")
