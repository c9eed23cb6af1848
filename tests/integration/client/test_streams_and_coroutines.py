"""Generator methods and `async def` methods."""

import asyncio
import contextlib
import itertools
import os
import weakref

import pytest

import remote
from remote.exceptions import RemoteError
from tests.support.probe import LazyProbe
from tests.support.waiting import until

pytestmark = pytest.mark.usefixtures("embedded")


@pytest.fixture(params=["plain", "async"])
def Source(request):
    class Plain:
        made, closed = 0, False

        def count(self, stop=None, error=None):
            try:
                for self.made in itertools.islice(itertools.count(), stop):
                    yield self.made
                if error:
                    raise error
            finally:
                self.closed = True

        def indirectly(self, stop):
            return self.count(stop)

        def crash(self):
            os._exit(1)

    class Async(Plain):
        async def count(self, stop=None, error=None):
            for item in Plain.count(self, stop, error):
                await asyncio.sleep(0)
                yield item

    return remote.remote_class(Plain if request.param == "plain" else Async)


@pytest.mark.parametrize("options", [{}, {"wait": False}, {"max_concurrency": 4}], ids=str)
def test_a_generator_streams_and_keeps_its_actor_alive(Source, options):
    assert list(Source.options(**options)().count(50)) == [*range(50)]


def test_a_generator_that_a_plain_method_returns_streams_too(Source):
    assert list(Source().indirectly(20)) == [*range(20)]
    source = Source.options(wait=False)()
    assert list(source.indirectly(20).get()) == [*range(20)]


def test_an_endless_generator_keeps_near_its_reader_and_is_closed_when_dropped(Source):
    source = Source()
    stream = source.count()
    assert [next(stream), next(stream)] == [0, 1]
    assert source.made < 20 and not source.closed
    del stream
    until(lambda: source.closed)


@pytest.mark.parametrize("wait", [True, False])
def test_a_stream_can_be_closed_as_a_generator_can(Source, wait):
    async def read_one(stream):
        async with contextlib.aclosing(stream):
            return await anext(stream)

    source = Source.options(wait=wait)()
    with contextlib.closing(source.count()) as stream:
        assert next(stream) == 0
    assert source.closed and list(stream) == []
    source.closed, stream = False, source.count()
    assert asyncio.run(read_one(stream)) == 0 and source.closed


def test_an_error_comes_after_the_items_before_it(Source):
    stream = Source().count(2, KeyError("midway"))
    assert [next(stream), next(stream)] == [0, 1]
    with pytest.raises(KeyError, match="midway"):
        next(stream)
    assert list(stream) == []


def test_a_stream_cut_by_a_restart_fails_instead_of_ending_early(Source):
    source = Source.options(max_restarts=1)()
    stream = source.count(100)
    next(stream)
    with pytest.raises(RemoteError):
        source.crash()
    with pytest.raises(RemoteError, match="stream"):
        list(stream)


def test_async_for_reads_a_stream(Source):
    async def read(stream):
        return [item async for item in stream]

    assert asyncio.run(read(Source().count(20))) == asyncio.run(read(Source.options(wait=False)().count(20)))
    assert asyncio.run(read(Source().count(3))) == [0, 1, 2]


@pytest.fixture
def Mailbox():
    @remote.remote_class(wait=False)
    class Mailbox:
        def __init__(self):
            self.queue, self.log = asyncio.Queue(), []

        async def take(self):
            return await self.queue.get()

        def put(self, item):
            self.queue.put_nowait(item)

        async def nap(self, name):
            self.log.append(name)
            await asyncio.sleep(0.01)
            self.log.append(name)

        async def ask(self, other):
            return await other.echo("answer")

        async def echo(self, value):
            return value

        async def fail(self, kind):
            raise kind("from a task")

    return Mailbox


def test_async_methods_share_one_loop(Mailbox):
    mailbox = Mailbox.options(max_concurrency=3)()
    takers = [mailbox.take(), mailbox.take()]
    mailbox.put("a"), mailbox.put("b")
    assert remote.gather(takers) == ["a", "b"]
    assert mailbox.ask(LazyProbe()).get() == mailbox.ask(mailbox).get() == "answer"


def test_async_methods_take_turns_by_default(Mailbox):
    mailbox = Mailbox()
    mailbox.nap("a"), mailbox.nap("b")
    assert mailbox.log == ["a", "a", "b", "b"]


def test_an_async_actor_that_awaits_itself_is_told_so(Mailbox):
    mailbox = Mailbox()
    with pytest.raises(RemoteError, match="a call to itself"):
        mailbox.ask(mailbox).get(timeout=30)


def test_an_async_actor_survives_any_error(Mailbox):
    mailbox = Mailbox()
    for kind in (ValueError, SystemExit, KeyboardInterrupt, asyncio.CancelledError):
        with pytest.raises(RemoteError, match=f"{kind.__name__}: from a task"):
            mailbox.fail(kind).get()
    assert mailbox.echo(1).get() == 1


def test_a_generator_whose_future_is_dropped_unread_is_freed_in_the_actor():
    @remote.remote_class(wait=False)
    class Keeper:
        def __init__(self):
            self.made = weakref.WeakSet()

        def stream(self):
            self.made.add(generator := (n for n in range(3)))
            return generator

        def alive(self):
            return len(self.made)

    keeper = Keeper()
    kept = keeper.stream()
    keeper.stream()
    until(lambda: keeper.alive().get() == 1)
    assert list(kept.get()) == [0, 1, 2]


def test_an_iterator_that_outlives_a_borrowed_handle_fails_rather_than_hangs():
    @remote.remote_class
    class Table:
        def rows(self):
            return (row for row in range(100))

    @remote.remote_class
    class Reader:
        def start(self, table):
            self._rows = remote.call(table.rows).get()
            self._driver = weakref.ref(table.__xparl_lease__.driver)

        def is_disconnected(self):
            return not self._driver().call_queue.fds

        def read(self):
            return next(self._rows)

    table, reader = Table(), Reader()
    reader.start(table)
    until(reader.is_disconnected)
    with pytest.raises(RemoteError, match="dropped its last handle"):
        remote.call(reader.read).get(timeout=20)
