"""A pool's decisions about items, with no process: how they are batched, blamed, and held back."""

import itertools
import signal

import pytest

from remote.calls import items
from remote.calls import stream as s
from remote.calls.journal import JOURNAL_BYTES, BatchJournal
from remote.calls.pickling import values
from remote.client.futures import ErrorFactory
from remote.exceptions import ActorDiedError
from remote.job.actor.pool_batch import Batch
from remote.parallel.pools.ordered_map import OrderedMap
from remote.parallel.pools.work_queue import BatchSizer, load
from remote.resources import MIB
from remote.shipping.state.views import Tracker
from remote.system.shared_memory import Segment

DEATH = ErrorFactory.saying(ActorDiedError, "it died")


def fed(source, retries=0, batch=1):
    work = OrderedMap("run", [source], retries, slots=2, wake=lambda: None, tracker=Tracker(None, False, print))
    work.sizer = BatchSizer(batch)
    work.feed()
    return work


def keys(batch):
    return [item.key for item in batch]


def as_record(payload):
    return s.CallRecord(s.EACH, 1, "run", payload[0], (), payload[1])


@pytest.mark.parametrize(("item_s", "settled"), [(1e-7, items.MOST_ITEMS), (1e-3, 5), (0.1, 1)])
def test_batches_start_at_one_item_and_settle_at_a_few_milliseconds(item_s, settled):
    sizer, sizes = BatchSizer(), []
    for _ in range(8):
        sizes.append(sizer.size)
        sizer.note(sizer.size, sizer.size, sizer.size * item_s)
    assert sizes[0] == 1 and sizes[-1] == max(sizes) == settled


def test_a_batch_leaves_the_other_actors_their_share_and_a_large_item_goes_alone():
    assert keys(fed(range(8), batch=100).take(4)) == [0, 1]
    work = fed([0, 1, bytes(MIB), 3, 4], batch=100)
    assert [keys(work.take(1)) for _ in range(3)] == [[0, 1], [2], [3, 4]]


def test_items_that_take_less_than_a_round_trip_are_not_shared_out():
    work = fed(range(20), batch=100)
    work.sizer.note(100, 100, 100e-6)
    assert len(work.take(len(work.queue) + 1)) == 1 and len(work.take(4)) == 19


def test_a_death_in_a_batch_is_held_against_no_item():
    work = fed(range(3), retries=1, batch=3)
    work.lose(work.take(1), DEATH)
    for key, deaths in enumerate([1, 0, 2]):
        for _ in range(deaths):
            batch = work.take(1)
            assert keys(batch) == [key]
            work.lose(batch, DEATH)
        if deaths < 2:
            work.finish(work.take(1), [values.dump(key)])
    first, second, third = (outcome for _, outcome in work.results(ordered=True))
    assert [load(first, ""), load(second, "")] == [0, 1] and "item 2, on all 2 tries" in str(third.make())


def test_without_retries_nothing_that_may_have_run_is_sent_again():
    work = fed(range(3), batch=3)
    work.lose(work.take(1), DEATH)
    assert not work.queue and not work.out
    assert "a batch of 3 items, 0 to 2" in str(next(work.results(ordered=True))[1].make())


def test_few_large_items_are_read_ahead():
    assert len(fed(itertools.repeat(0)).queue) == 32
    assert len(fed(itertools.repeat(bytes(20 * MIB))).queue) == 4


def test_unread_results_hold_back_new_items_but_not_the_one_that_the_reader_waits_for():
    work, large = fed(itertools.count(), retries=1), (b"", [memoryview(bytes(20 * MIB))])
    awaited, finished = work.take(1), 0
    while batch := work.take(1):
        work.finish(batch, [large])
        finished += 1
    assert finished == 4
    work.lose(awaited, DEATH)
    batch = work.take(1)
    assert keys(batch) == [0] and not work.take(1)
    work.finish(batch, [large])
    assert [key for key, _ in itertools.islice(work.results(ordered=True), 2)] == [0, 1]
    assert keys(work.take(1)) == [5]


def test_a_batch_that_is_cut_gives_each_result_once_and_starts_no_more():
    running, (a, b, c) = {}, map(values.dump, "abc")
    batch = Batch(as_record(items.pack(items.Items([a, b, c]))), running)
    batch.add(a)
    assert not batch.is_stopped and items.unpack(as_record(running["1"].cut())).values == [a]
    batch.add(b)
    assert batch.is_stopped and batch.cut() is None
    assert items.unpack(as_record(batch.close())).values == [b] and not running


@pytest.mark.parametrize("kind", [list, tuple, iter])
def test_only_small_values_that_cannot_change_are_left_unpickled(kind):
    plain = [*range(40), None, True, 0.5, "\ud800", b"b"]
    source = [*plain, [1], "long" * 100, 10**400, (1,), signal.SIGINT, 7]
    work, sent = fed(kind(source), batch=100), []
    while batch := work.take(1):
        sent += items.unpack(as_record(items.pack(items.Items([item.payload for item in batch])))).values
        work._note_read(len(batch), 0)
        work.feed()
    assert [type(value) is tuple for value in sent] == [False] * len(plain) + [True] * 5 + [False]
    loaded = [values.load(*value)[0][0] if type(value) is tuple else value for value in sent]
    assert loaded == source and list(map(type, loaded)) == list(map(type, source))


def journaled(count):
    segment = Segment(JOURNAL_BYTES)
    request = items.Items([values.dump(number) for number in range(count)], journal=segment.offer)
    journal, batch = BatchJournal(segment.map()), Batch(as_record(items.pack(request)), {})
    segment.close()
    return journal, batch, request


def test_a_closed_journal_has_the_results_so_far_and_lets_no_further_item_start():
    journal, batch, _ = journaled(4)
    batch.add((b"first", ()))
    batch.add((b"second", ()))
    assert not batch.is_stopped and journal.close() == [b"first", b"second"]
    batch.add((b"third", ()))
    assert batch.is_stopped


@pytest.mark.parametrize("size", [10_000, MIB])
def test_no_item_starts_after_a_result_that_is_not_in_the_journal(size):
    journal, batch, _ = journaled(100)
    while not batch.is_stopped:
        batch.add((bytes(size), ()))
    assert len(journal.close()) == len(batch.results) - 1


def test_an_actor_that_cannot_reach_the_journal_runs_only_the_first_item():
    *_, request = journaled(4)
    assert len(Batch(as_record(items.pack(request)), {}).items) == 1


@pytest.mark.parametrize("retries", [0, 1])
def test_a_preempted_item_uses_no_retry_and_without_retries_never_runs_twice(retries):
    work = fed([0], retries)
    for _ in range(3):
        if batch := work.take(1):
            work.lose(batch, DEATH, preempted=True)
    assert [item.deaths for item in work.queue] == [0] * retries
