"""A handle stands for an instance, and the decorated name for the class."""

import abc
import copy
import dataclasses
import functools
import inspect
import os
import pickle
import pydoc
import threading
import typing

import pytest

import remote
from remote.exceptions import RemoteAttributeError, RemoteError
from tests.support.probe import LazyProbe, Probe
from tests.support.waiting import until

pytestmark = pytest.mark.usefixtures("embedded")


@pytest.fixture(scope="module", params=[True, False], ids=["waiting", "futures"])
def mode(request):
    return request.param


@pytest.fixture(scope="module")
def result(mode):
    return (lambda value: value) if mode else remote.FutureObject.get


@pytest.fixture
def Shelf(mode):
    class Scale:
        factor = 2

        def __call__(self, x):
            return x * self.factor, os.getpid()

    @remote.remote_class(wait=mode)
    class Shelf:
        """Holds things."""

        LIMIT = 3

        def __init__(self, *items):
            self.items, self.model = list(items), Scale()

        def add(self, item, *, times: int = 1):
            """Put it on the shelf."""
            self.items += [item] * times

        @property
        def count(self):
            return len(self.items)

        @count.setter
        def count(self, count):
            del self.items[count:]

        @functools.cached_property
        def first(self):
            return self.items[0]

        @staticmethod
        def double(x):
            return 2 * x

        @classmethod
        def limit(cls):
            return cls.LIMIT

        def by_name(self):
            return Shelf.LIMIT, Shelf.double(4), Shelf.limit(), isinstance(self, Shelf)

        def __len__(self):
            return len(self.items)

        def __getitem__(self, index):
            return self.items[index]

        def __setitem__(self, index, item):
            self.items[index] = item

        def __delitem__(self, index):
            del self.items[index]

        def __contains__(self, item):
            return item in self.items

        def __iter__(self):
            return iter(self.items)

        def __call__(self, index):
            return self.items[index]

    return Shelf


def test_reading_gives_a_copy_after_earlier_calls(Shelf):
    shelf = Shelf("a")
    shelf.add("b", times=2)
    assert (shelf.items, shelf.count, shelf.first, shelf.LIMIT) == (["a", "b", "b"], 3, "a", 3)
    items = shelf.items
    items.append("only in the copy")
    assert shelf.count == 3


def test_assignment_and_deletion_reach_the_actor(Shelf):
    shelf = Shelf(1, 2, 3)
    shelf.count, shelf.label = 2, "new"
    assert (shelf.items, shelf.label) == ([1, 2], "new")
    del shelf.label
    assert not hasattr(shelf, "label") and hasattr(shelf, "items") and hasattr(shelf, "add")
    with pytest.raises(RemoteAttributeError, match="no attribute 'label'"):
        shelf.label()


def test_a_callable_attribute_runs_in_the_actor(Shelf, result):
    shelf = Shelf()
    shelf.model.factor = 5
    value, pid = result(shelf.model(2))
    assert (value, shelf.model.factor) == (10, 5) and pid != os.getpid()
    assert remote.call(shelf.model, 3).get() == (15, pid)


def test_container_operations_and_calling(Shelf, result):
    shelf = Shelf("a", "b", "c")
    shelf[0] = "z"
    del shelf[1]
    assert (len(shelf), shelf[-1], shelf[:1], "z" in shelf, "a" in shelf) == (2, "c", ["z"], True, False)
    assert list(shelf) == ["z", "c"] and list(reversed(shelf)) == ["c", "z"]
    assert result(shelf(1)) == "c"


def test_a_class_without_them_has_no_container_operations():
    probe = Probe()
    assert probe and not callable(probe)
    for operation in (len, iter, lambda handle: handle[0]):
        with pytest.raises(TypeError, match="Probe"):
            operation(probe)


def test_static_and_class_methods_and_the_class_by_its_own_name(Shelf, result):
    shelf = Shelf()
    assert (result(shelf.double(2)), result(shelf.limit())) == (4, 3)
    assert (Shelf.double(2), Shelf.limit(), Shelf.LIMIT) == (4, 3, 3)
    assert result(shelf.by_name()) == (3, 8, 3, True)


def test_help_and_signatures(Shelf):
    shelf = Shelf()
    assert str(inspect.signature(Shelf)) == "(*items)"
    assert str(inspect.signature(shelf.add)) == "(item, *, times: int = 1)"
    assert (str(inspect.signature(shelf.double)), str(inspect.signature(shelf.limit))) == ("(x)", "()")
    for subject in (Shelf, shelf):
        text = pydoc.render_doc(subject, renderer=pydoc.plaintext)
        assert "Holds things." in text and "Put it on the shelf." in text
    assert "Put it on the shelf." in pydoc.render_doc(shelf.add)
    assert {"add", "LIMIT"} <= set(dir(shelf))


def test_a_notebook_shows_a_handle_without_asking_the_actor():
    probe = Probe()
    probe.destroy()
    assert probe._ipython_canary_method_should_not_exist_ is not None
    assert repr(probe) == f"<actor Probe ({remote.info(probe).id})>"


def test_the_original_is_the_plain_class():
    local = Probe._original()
    assert local.pid() == os.getpid() and isinstance(local, Probe)
    assert Probe().echo(local).seen == []


def test_plain_pickle_and_copy_work_on_an_instance_of_the_original():
    local = Probe._original()
    local.note(1)
    twins = [pickle.loads(pickle.dumps(local, protocol)) for protocol in (2, 5)]
    for twin in (*twins, copy.copy(local), copy.deepcopy(local), pickle.loads(Probe().run(pickle.dumps, local))):
        assert type(twin) is type(local) and twin.seen == [1]


def test_the_users_names_never_collide_with_the_handles():
    @remote.remote_class
    class Greedy:
        def __init__(self, cls, self_):
            self._lease, self.link, self._original, self.ref = cls, self_, 3, 4

        def _call(self, self_, name, handle):
            return self_, name, handle

        def destroy(self):
            return "mine"

        def options(self):
            return "mine too"

    greedy = Greedy(cls=1, self_=2)
    assert (greedy._lease, greedy.link, greedy._original, greedy.ref) == (1, 2, 3, 4)
    assert greedy._call(self_=1, name=2, handle=3) == (1, 2, 3)
    assert (greedy.destroy(), greedy.options()) == ("mine", "mine too")


def test_a_class_that_forwards_unknown_names():
    @remote.remote_class
    class Wrapper:
        def __init__(self):
            self.inner = [3, 1]

        def __getattr__(self, name):
            return getattr(self.inner, name)

    wrapper = Wrapper()
    wrapper.append(2)
    assert wrapper.inner == [3, 1, 2] and not hasattr(wrapper, "nothing")


def test_iteration_by_index_and_by_next():
    @remote.remote_class
    class Indexed:
        def __getitem__(self, index):
            return "ab"[index]

    @remote.remote_class
    class Countdown:
        left = 5

        def __iter__(self):
            return self

        def __next__(self):
            if not self.left:
                raise StopIteration
            self.left -= 1
            return self.left

    countdown = Countdown()
    assert list(Indexed()) == ["a", "b"]
    assert (next(countdown), next(iter(countdown)), countdown.left) == (4, 3, 3)
    assert list(countdown) == [2, 1, 0] and next(countdown, "over") == "over"


def test_subclasses_with_both_spellings_of_super():
    class Root:
        def path(self):
            return ["root"]

    @remote.remote_class(wait=False)
    class Old(Root):
        def path(self):
            return [*super(Old, self).path(), "old"]  # noqa: UP008

    class Bare(Old):
        def path(self):
            return [*super().path(), "bare"]

    @remote.remote_class(wait=True)
    class Named(Bare):
        def path(self):
            return [*super(Named, self).path(), "named"]  # noqa: UP008

    @remote.remote_class(wait=True)
    class Explicit(Named):
        def path(self):
            return [*Named.path(self), "explicit"]

    assert Old().path().get() == ["root", "old"]
    assert Bare().path().get() == ["root", "old", "bare"]
    explicit = Explicit()
    assert explicit.path() == Explicit._original().path() == ["root", "old", "bare", "named", "explicit"]
    assert all(isinstance(explicit, cls) for cls in (Root, Old, Bare, Named, Explicit))
    assert not isinstance(Old(), Bare) and not isinstance(explicit, Probe)
    assert issubclass(Named, Old) and not issubclass(Old, Named)


def test_abstract_generic_slotted_and_data_classes():
    T = typing.TypeVar("T")

    class Base(abc.ABC, typing.Generic[T]):
        @abc.abstractmethod
        def value(self):
            return 1

    @remote.remote_class
    class Concrete(Base[int]):
        def value(self):
            return super(Concrete, self).value() + 1  # noqa: UP008

    @remote.remote_class
    @dataclasses.dataclass(slots=True)
    class Point:
        x: int
        tags: list = dataclasses.field(default_factory=list)

    assert Concrete().value() == 2
    point = Point(x=4)
    assert (point.x, point.tags) == (4, [])
    with pytest.raises(TypeError, match="abstract"):
        remote.remote_class(Base)()


def test_a_torch_module_as_an_actor():
    torch = pytest.importorskip("torch")

    @remote.remote_class
    class Net(torch.nn.Module):
        def __init__(self):
            super(Net, self).__init__()  # noqa: UP008
            self.layer = torch.nn.Linear(2, 1)

        def forward(self, x):
            return self.layer(x)

    net = Net()
    net.load_state_dict({"layer.weight": torch.ones(1, 2), "layer.bias": torch.zeros(1)})
    assert net(torch.tensor([1.0, 2.0])).item() == net.layer(torch.tensor([2.0, 1.0])).item() == 3
    assert [tuple(parameter.shape) for parameter in net.parameters()] == [(1, 2), (1,)]


def test_handles_can_be_passed_compared_and_copied():
    store, user = Probe(), Probe()
    assert user.run(lambda other: (other.note(7), isinstance(other, Probe)), store) == (7, True)
    assert user.run(lambda method: method(8), store.note) == 8
    assert store.seen == [7, 8]
    twins = user.echo(store), pickle.loads(pickle.dumps(store)), copy.copy(store), copy.deepcopy(store)
    assert {store, *twins} == {store} and store != user


def test_an_attribute_that_holds_a_callable_actor_reads_as_its_handle():
    @remote.remote_class
    class Policy:
        def __call__(self):
            return 1

    holder, policy = Probe(), Policy()
    holder.policy = policy
    assert holder.policy == policy


def test_actors_create_actors():
    def delegate():
        child = Probe()
        return child, child.run(lambda: Probe().pid()), os.getpid()

    parent = Probe()
    child, grandchild_pid, parent_pid = parent.run(delegate)
    assert len({os.getpid(), parent_pid, child.pid(), grandchild_pid}) == 4


def test_calls_from_many_threads_keep_their_order_and_their_answers(mode, result):
    probe, answers = Probe.options(wait=mode)(), {}

    def work(thread):
        answers[thread] = [result(sent) for sent in [probe.note((thread, n)) for n in range(200)]]

    threads = [threading.Thread(target=work, args=(thread,)) for thread in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    seen = probe.seen
    for thread in range(6):
        assert answers[thread] == [call for call in seen if call[0] == thread] == [(thread, n) for n in range(200)]


def test_calls_run_once_and_in_order_with_the_arguments_of_the_moment_though_their_futures_are_dropped():
    probe, box = LazyProbe(), [0]
    for box[0] in range(2000):
        probe.note(box)
    assert probe.seen == [[n] for n in range(2000)]


def test_an_actor_that_waits_on_itself_is_told_so():
    probe = Probe()
    for wait in (lambda me: me.pid(), lambda me: me.seen, lambda me: remote.gather([remote.call(me.pid)])):
        with pytest.raises(RemoteError, match=r"own actor Probe .* waits on a call to itself"):
            probe.run(wait, probe)
    probe.run(lambda me: remote.call(me.note, "later") and None, probe)
    assert until(lambda: probe.seen) == ["later"]
