"""When a waiting thread polls, on a clock that the tests move."""

import pytest

from remote.calls import polling

EVENTS = [(3, 1)]
QUICK_S, SLOW_S, YIELD_S = 0.00003, 0.01, 0.000002


class Thread:
    def __init__(self):
        self.poller = polling.AdaptivePoller()
        self.now, self.yield_s, self.polled_s = 100.0, YIELD_S, 0.0

    def yield_core(self):
        self.now += self.yield_s

    def wait(self, seconds):
        """Wait for a reply that takes this long, and say whether polling found it."""
        since, due = self.now, self.now + seconds
        found = self.poller.poll_briefly(lambda _: EVENTS if self.now >= due else [], since)
        self.polled_s += self.now - since
        if not found:
            self.now = max(self.now, due)
            self.poller.note_woken(since)
        return found == EVENTS


@pytest.fixture
def thread(monkeypatch):
    thread = Thread()
    monkeypatch.setattr(polling, "monotonic", lambda: thread.now)
    monkeypatch.setattr(polling, "sched_yield", thread.yield_core)
    return thread


def test_it_polls_only_after_a_quick_reply(thread):
    assert [thread.wait(QUICK_S) for _ in range(3)] == [False, True, True]
    assert not thread.wait(SLOW_S)
    thread.polled_s = 0
    assert not any(thread.wait(SLOW_S) for _ in range(10)) and thread.polled_s == 0
    assert [thread.wait(QUICK_S) for _ in range(2)] == [False, True]


def test_a_wait_has_one_period_of_polling_however_many_events_come(thread):
    thread.wait(QUICK_S)
    assert thread.poller.poll_briefly(lambda _: EVENTS, thread.now) == EVENTS
    assert thread.poller.poll_briefly(lambda _: EVENTS, thread.now - polling.LONGEST_POLL_S) == []


def test_replies_that_are_quick_and_slow_in_turn_cost_little(thread):
    began = thread.now
    for _ in range(20_000):
        thread.wait(QUICK_S)
        thread.wait(0.001)
    assert 0 < thread.polled_s < 0.011 * (thread.now - began)


def test_it_all_but_stops_while_the_core_is_wanted_and_starts_again_afterwards(thread):
    for _ in range(10_000):
        thread.wait(QUICK_S)
    began, thread.polled_s, thread.yield_s = thread.now, 0, 0.003
    while thread.now < began + 5:
        thread.wait(5 * QUICK_S)
    assert thread.polled_s < 0.015 * 5
    thread.now, thread.yield_s = thread.now + 1, YIELD_S
    thread.wait(QUICK_S)
    assert all(thread.wait(QUICK_S) for _ in range(10))


def test_it_does_not_poll_after_long_work_however_quickly_the_next_call_comes(thread):
    for _ in range(10):
        thread.wait(QUICK_S)
        thread.now += SLOW_S
    assert thread.polled_s == 0
