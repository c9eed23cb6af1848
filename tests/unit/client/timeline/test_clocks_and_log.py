"""Putting a worker's times on the program's clock, and keeping the log of calls small."""

import random

import pytest

from remote.client import call_log
from remote.client.timeline.clocks import WorkerClock


@pytest.mark.parametrize("offset", [0, -9e6, 4e5])
@pytest.mark.parametrize("drift", [0, 1e-4, -1e-4])
def test_a_clock_that_differs_and_drifts_for_hours_is_followed_despite_slow_replies(offset, drift):
    rng = random.Random(3)
    moments = sorted(1e7 + rng.uniform(0, 20_000) for _ in range(20_000))
    remote_times = [offset + moment * (1 + drift) for moment in moments]
    arrivals = [moment + rng.choice([0.001, 0.001, 0.05, 30]) for moment in moments]
    converted = list(map(WorkerClock(zip(remote_times, arrivals, strict=True)).to_own, remote_times))
    assert converted == sorted(converted)
    for moment, shown, arrival in zip(moments, converted, arrivals, strict=True):
        assert moment <= shown <= min(arrival + 1e-6, moment + 0.01)


def test_the_log_keeps_its_latest_entries_and_counts_the_calls_that_it_drops():
    log, process = call_log.CallLog(10_000), call_log.Process("job", "Actor", 1, 1, "worker", "host")
    for number in range(100):
        log.add(call_log.Entry(process, number, 3, bytes(800)))
    entries, dropped = log.read()
    assert [entry.received_at for entry in entries] == list(range(90, 100)) and dropped == 270
