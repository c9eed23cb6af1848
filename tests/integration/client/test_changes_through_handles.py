"""`learner.history.append(1)` changes the actor's list, and `old = learner.history` is still a copy.

pytest splits the expressions inside `assert` into variables, so the ones under test stand outside.
"""

import asyncio
import contextlib
import io
import os
import random
import re
import threading
import types
import weakref

import numpy as np
import pytest

import remote
from remote.exceptions import RemoteAttributeError, RemoteError
from tests.support.waiting import until

pytestmark = pytest.mark.usefixtures("embedded")


def define():
    class Optimizer:
        def __init__(self):
            self.steps, self.param_groups = 0, [{"lr": 1}, {"lr": 2}]

        def step(self):
            self.steps += 1
            return self.steps

        def lock(self):
            self.steps += 1
            return threading.Lock()

        async def later(self):
            return self.step()

        def counting(self):
            yield self.step()
            yield self.step()

        def __iter__(self):
            return iter([{"batch": 1}])

        @contextlib.contextmanager
        def hundred_more(self):
            self.steps += 100
            yield self.steps
            self.steps -= 10

        def save(self, file):
            file.write(str(self.steps))

        def load(self, file):
            self.steps = int(file.read())

    class Model:
        def __init__(self):
            self.layers, self.note = [[0]], "note"

        def __call__(self):
            return os.getpid()

        def __getitem__(self, index):
            return self.layers[index]

    class Learner:
        def __init__(self):
            self.reset()

        def reset(self):
            self.optimizer, self.cfg, self.model = Optimizer(), types.SimpleNamespace(lr=1), Model()
            self.history, self.table, self.weights = [{"loss": 1}], {"a": 1}, np.arange(4.0)
            self.pattern, self.reads, self.lent = re.compile("a+"), 0, weakref.WeakSet()

        def state(self):
            parts = vars(self.optimizer), self.cfg, vars(self.model), self.history, self.table, self.reads
            return repr((*parts, self.weights.tolist()))

        @property
        def counted(self):
            self.reads += 1
            return self.table

        @property
        def fresh(self):
            self.lent.add(made := Optimizer())
            return made

        def still_lent(self):
            return len(self.lent)

        def __getitem__(self, index):
            return self.history[index]

    return Learner


Learner = define()


@pytest.fixture(scope="module", params=[True, False], ids=["waiting", "futures"])
def actor(request, embedded):
    return remote.remote_class(wait=request.param)(define())()


@pytest.fixture
def learner(actor):
    remote.call(actor.reset).get()
    return actor


CHANGES = """
learner.optimizer.step()
y = learner.optimizer.step()
learner.optimizer.lock()
learner.cfg.x = 1
del learner.cfg.lr
setattr(learner.cfg, "lr", 5)
vars(learner.cfg).update(x=2)
learner.history.append(1)
learner.history.extend(n for n in range(2))
learner.history[-1].update(loss=2)
learner.weights[0] = 7
learner.weights[1:] *= 2
learner.weights.reshape(2, 2)[0].fill(9)
learner.table["a"] += 1
learner.counted["a"] += 1
del learner.table["a"]
learner.table.setdefault("k", []).append(1)
learner.optimizer.param_groups[0]["lr"] = 0.5
learner[0]["loss"] = 3
getattr(learner, "history").append(1)
learner.model.layers.append(1)
learner.model[0].append(1)
del learner.model.note
y = list(learner.optimizer.counting())
learner.it = iter([1]); y = next(learner.it), next(learner.it, 0); del learner.it; learner.cfg.lr = y
y = asyncio.run(learner.optimizer.later())
with learner.optimizer.hundred_more() as y: pass
""".strip().splitlines()


@pytest.mark.parametrize("line", CHANGES)
def test_a_change_has_the_effect_that_it_has_on_a_local_object(learner, line):
    local = Learner()
    there, here = ({"learner": subject, "asyncio": asyncio} for subject in (learner, local))
    exec(line, there)
    exec(line, here)
    assert remote.call(learner.state).get() == local.state() != Learner().state()
    assert there.get("y") == here.get("y")


def test_reading_gives_plain_values(learner):
    missing, out = object(), np.zeros(4)
    old = learner.history
    old.append(1)
    learner.weights.cumsum(out=out)
    read = learner.weights.mean(), list(learner.table.items()), learner.cfg.lr, learner.table.get("z", missing)
    match = learner.pattern.match("aab")
    assert (type(old), len(learner.history), out[-1], match[0]) == (list, 1, 6, "aa")
    assert read == (1.5, [("a", 1)], 1, missing)


def test_tensors_change_in_place_and_are_read_as_copies(learner):
    torch = pytest.importorskip("torch")
    learner.net, learner.w = torch.nn.Sequential(torch.nn.Linear(1, 1)), torch.ones(2, 2)
    learner.net[0].weight.data.fill_(3)
    learner.w.view(-1)[:2].zero_()
    learner.w.clone().add_(5)
    total = learner.w.numpy().sum()
    weight = learner.net[0].weight.item()
    assert (total, weight) == (2, 3)
    with pytest.raises(TypeError, match="would change a copy"):
        for parameter in learner.net.parameters():
            parameter.requires_grad = False


def test_a_file_is_the_callers_and_a_change_that_needs_it_is_refused(learner):
    learner.optimizer.step()
    learner.optimizer.save(file := io.StringIO())
    assert file.getvalue() == "1"
    with pytest.raises(TypeError, match=r"optimizer\.load would change a copy"):
        learner.optimizer.load(io.StringIO("5"))
    with pytest.raises(TypeError, match=r"would change a copy.*could not be pickled"):
        learner.history.append(threading.Lock())


def test_a_loop_that_would_change_copies_is_refused_unless_its_items_are_new(learner):
    with pytest.raises(TypeError, match=r"would change a copy of each item of optimizer\.param_groups"):
        for group in learner.optimizer.param_groups:
            group["lr"] = 0
    for batch in learner.optimizer:
        batch["batch"] += 1
    assert batch == {"batch": 2}


def test_a_shuffle_that_would_be_lost_on_either_side_is_refused(learner):
    learner.rng = random.Random(0)
    with pytest.raises(TypeError, match="shuffle would change a copy of history"):
        random.Random(0).shuffle(learner.history)
    with pytest.raises(TypeError, match=r"rng\.shuffle would change a copy"):
        learner.rng.shuffle([1, 2, 3])


def test_errors_keep_their_types(learner):
    with pytest.raises(KeyError, match="nothing"):
        learner.table.pop("nothing")
    with pytest.raises(RemoteAttributeError, match=r"cfg\.nothing"):
        learner.cfg.nothing.append(1)


def test_the_actor_lets_go_also_when_an_argument_raises(learner):
    learner.fresh.step()
    assert remote.call(learner.still_lent).get() == 0
    with contextlib.suppress(ZeroDivisionError):
        learner.fresh.save(1 / 0)
    with contextlib.suppress(ZeroDivisionError):
        learner.fresh.steps += 1 / 0
    assert until(lambda: remote.call(learner.still_lent).get() == 0)


@pytest.mark.parametrize("concurrency", [1, 2])
def test_an_error_that_cannot_be_formatted_still_arrives(concurrency):
    class Odd(Exception):
        def __getattr__(self, name):
            raise KeyError(name)

    @remote.remote_class(wait=False, max_concurrency=concurrency)
    class Failing:
        def fail(self):
            raise Odd("odd indeed")

    failing = Failing()
    for _ in range(3):
        with pytest.raises(RemoteError, match=r"(?s)Odd: odd indeed.*in fail"):
            failing.fail().get(timeout=30)


def test_get_does_not_take_a_timeout_for_block(learner):
    future = remote.call(learner.still_lent)
    for timeout in (0.5, 1.0, 5, "5s"):
        with pytest.raises(TypeError, match="timeout="):
            future.get(timeout)
    assert [future.get(block) for block in (1, True, 0, False)] == [0] * 4
