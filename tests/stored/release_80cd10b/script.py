"""The top of the user's main script, then and now. The samples name what is here, so add to it, but change nothing."""

import dataclasses
import enum
import threading
import types

import library
import numpy as np

import remote

FACTOR = 3
LOCK = threading.Lock()


def triple(number):
    return FACTOR * number


def names_modules_by_chance():
    """cloudpickle takes these attributes for modules of `remote`, and has them imported."""
    thing = types.SimpleNamespace(home=1, resources=2, client=3, options=4)
    return remote.__name__, thing.home + thing.resources + thing.client + thing.options


class Colour(enum.Enum):
    RED = 1


@dataclasses.dataclass
class Point:
    x: int
    y: int


@remote.remote_class(n_cpu=0, max_memory="1GiB", env={"SEED": "7"})
class Model:
    def __init__(self, weight):
        self.weight = weight

    def predict(self, number):
        return self.weight * number


@remote.remote_class
class Pair:
    def __init__(self, left, right):
        self.left, self.right = left, right

    def __reduce__(self):
        return type(self), (self.left, self.right)


class Base:
    def greet(self):
        return "base"


@remote.remote_class
class Keeper(Base):
    def __init__(self, arrays, **things):
        self.arrays, self.things = arrays, things

    def greet(self):
        with LOCK:
            return f"{super(Keeper, self).greet()} {triple(2)}"  # noqa: UP008

    def evaluate(self, expression):
        return eval(expression, dict(self.things))

    def stream(self):
        yield from range(3)


class Summer:
    def __init__(self, part):
        self.part = part

    def step(self, state):
        return len(self.part)


def arrays():
    grid = np.arange(12, dtype="<i8").reshape(3, 4)
    return {
        "small": grid,
        "large": (np.arange(1 << 16) % 7).astype("u1"),
        "strided": grid[::2, ::-2],
        "fortran": np.asfortranarray(grid),
        "records": np.array([(1, 2.5)], dtype=[("a", "<i4"), ("b", "<f8")]),
        "objects": np.array(["a", None], dtype=object),
        "empty": np.zeros((0, 2)),
    }


def tables():
    """Slices of much larger wholes."""
    import pyarrow as pa

    column = pa.array(range(2000))
    wholes = column, pa.chunked_array([column]), pa.table({"n": column}), pa.record_batch({"n": column})
    return [whole.slice(5, 3) for whole in wholes]


def tensors():
    import torch

    grid = torch.arange(6.0).reshape(2, 3)
    return [grid, grid.T, grid.to(torch.bfloat16), torch.nn.Parameter(grid.clone()), grid[:0]]


def instances():
    return [Model._original(2), Pair._original(1, 2), library.Counter._original(3), library.Doubler._original(4)]


def public_names():
    """What `from remote import ...` gave."""
    names = "Executor FutureObject Pool as_completed broadcast call connect destroy disconnect gather get_actor group"
    errors = (
        "ActorDiedError ClusterError FutureFunctionError FutureGetRepeatedlyError FutureObjectEmpty "
        "RemoteAttributeError RemoteDeserializeError RemoteError RemoteSerializeError ResourceError"
    )
    return [
        *(getattr(remote, name) for name in f"{names} info iterate remote_class report_progress wait".split()),
        *(getattr(remote.exceptions, name) for name in errors.split()),
        remote.client.get_global_client,
    ]


def data(kind):
    """Four rows."""
    if kind == "array":
        return np.arange(24, dtype="<f8").reshape(4, 6)[:, ::2]
    if kind == "objects":
        return [{"a": {1, 2}, "b": b"x"}, (Point(1, 2), Colour.RED, triple), instances(), arrays()]
    if kind == "table":
        import pyarrow as pa

        return pa.table({"n": [1, None, 3, 4], "text": list("abcd"), "lists": [[1.5], [], None, [2.0]]})
    return tensors()[:4] if kind == "tensors" else "rows.parquet"


def run(name, kind="array", rounds=2, state=0, update=lambda state, total: (state + total, False)):
    options = {"shards": 1, "max_rounds": rounds, "checkpoint": f"{name}.checkpoint", "n_cpu": 0}
    return remote.iterate(Summer, data(kind), state, combine=max, update=update, **options)
