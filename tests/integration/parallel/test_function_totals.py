"""What a program tells the master of its functions, on a cluster of 8 CPUs."""

from concurrent.futures import ThreadPoolExecutor, wait

import pytest

import remote
from remote.client import connect
from remote.parallel.functions import reporter, totals
from remote.protocol import limits
from remote.protocol import messages as m
from tests.support import cancel_subject, function_subject
from tests.support.probe import hold, reached
from tests.support.waiting import until

pytestmark = pytest.mark.usefixtures("embedded")


@pytest.fixture(autouse=True)
def frequent_reports(monkeypatch):
    monkeypatch.setattr(reporter, "_PERIOD_S", 0.02)


def until_shown(name, waiting=0, running=0, done=0, failed=0, cancelled=0):
    def shown():
        (client,) = connect.current_core().ask(m.FULL_STATUS).cluster.clients
        for each in client.functions:
            counts = each.waiting, each.running, each.done, each.failed, each.cancelled
            if (each.name, *counts) == (name, waiting, running, done, failed, cancelled):
                return each
        return None

    return until(shown, f"the totals of {name}")


def test_calls_and_the_items_of_maps_are_counted_alike():
    calls = [function_subject.invert(number) for number in range(500)]
    function_subject.invert.map([0, 0, *range(1, 301)], return_exceptions=True)
    assert calls[0].exception() and wait(calls)
    shown = until_shown("invert", done=799, failed=3)
    assert 0 < shown.mean_s <= shown.longest_s and shown.total_s == pytest.approx(802 * shown.mean_s)


def test_waiting_running_and_cancelled_calls_are_told_apart(tmp_path):
    held, gate = remote.remote_function(hold, n_cpu=4), tmp_path / "gate"
    calls = [held(gate) for _ in range(5)]
    assert until_shown("hold", waiting=3, running=2).mean_s is None
    assert calls.pop().cancel()
    with ThreadPoolExecutor() as threads:
        threads.submit(held.map, [gate] * 1000)
        try:
            until_shown("hold", waiting=1002, running=2, cancelled=1)
        finally:
            gate.touch()
    until_shown("hold", done=1004, cancelled=1)


def test_a_call_waits_while_its_input_is_computed_and_fails_with_it(tmp_path):
    source = remote.remote_function(hold)(tmp_path / "gate")
    inverse = remote.remote_function(abs)(source)
    dependent = function_subject.factorial(inverse)
    until_shown("factorial", waiting=1)
    (tmp_path / "gate").touch()
    assert dependent.exception() and inverse.exception()
    until_shown("factorial", failed=1)


def test_a_generator_runs_until_its_stream_is_over(tmp_path):
    stream = function_subject.count(100)
    assert next(stream) == 0
    until_shown("count", running=1)
    assert len(list(stream)) == 99
    with pytest.raises(TypeError):
        list(function_subject.count("no number"))
    until_shown("count", done=1, failed=1)
    stream = remote.remote_function(cancel_subject.sleep_in_generator)(tmp_path / "gate")
    assert next(stream) == "first" and until(lambda: reached(tmp_path / "gate"))
    remote.cancel(stream)
    until_shown("sleep_in_generator", cancelled=1)


def test_nothing_is_sent_while_nothing_changes(monkeypatch):
    function_subject.scale(1).get()
    until_shown("scale", done=1)
    looks, sent, views = [], [], reporter._views
    monkeypatch.setattr(m, "ReportFunctions", sent.append)
    monkeypatch.setattr(reporter, "_views", lambda *args: looks.append(args) or views(*args))
    until(lambda: len(looks) > 3)
    assert not sent


def test_any_number_of_any_names_fits_in_a_message():
    program = totals.ProgramTotals()
    for number in range(2 * limits.FUNCTION_NAMES):
        program.of(f"{number}\udc80{'x' * 5000}").done += 1
    views = reporter._views(program, [])
    assert (len(views), sum(each.done for each in views)) == (limits.FUNCTION_NAMES, 2 * limits.FUNCTION_NAMES)
    assert m.decode(m.encode(m.ReportFunctions(views)))[1].functions == views
