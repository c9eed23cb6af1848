import argparse
import dataclasses
import functools
import io
import os
import random
import sys
import types

import numpy
import pytest

from remote.calls.pickling import singletons, values
from tests.support.round_trip import CallPickler, carried

LIBRARY = """
import argparse
class Engine:
    level = None
class Options(argparse.Namespace):
    pass
def start():
    global started
    started = Engine()
engine, options, started, NOTHING = Engine(), Options(), None, object()
"""


@pytest.fixture
def library(monkeypatch):
    """Each call imports it afresh, as another process would."""

    def load(folder="site-packages"):
        module = types.ModuleType("some_library")
        module.__file__ = f"/{folder}/some_library.py"
        exec(LIBRARY, vars(module))
        monkeypatch.setitem(sys.modules, module.__name__, module)
        monkeypatch.setattr(singletons, "_markers", singletons._Markers())
        return module

    return load


@pytest.mark.parametrize("draw", [random.random, functools.partial(random.uniform, 0, 1), numpy.random.rand])
def test_a_bound_generator_is_the_receivers_own(draw):
    body, _ = values.dump(draw)
    assert values.load(body)() != values.load(body)()


def test_scipy_and_torch_draw_from_the_receivers_generators():
    stats, torch = pytest.importorskip("scipy.stats"), pytest.importorskip("torch")
    for draw in (stats.norm.rvs, stats.norm(1, 2).rvs, stats.multivariate_normal(0).rvs):
        body, _ = values.dump(draw, CallPickler)
        assert values.load(body)() != values.load(body)()
    assert carried(torch.default_generator)[0] is torch.default_generator


def test_a_generator_of_the_programs_own_is_copied():
    got, _ = carried(sent := random.Random(1))
    assert got is not sent and got.random() == sent.random()


def test_the_environment_the_streams_and_sentinels_arrive_as_themselves():
    for sent in (os.environ, os.environb, sys.stdin, sys.stdout.buffer, sys.__stderr__):
        assert carried(sent)[0] is sent is singletons.find(*singletons.name_of(sent))
    assert carried(dataclasses.MISSING)[0] is dataclasses.MISSING


def test_captured_text_is_copied(monkeypatch):
    monkeypatch.setattr(sys, "stdout", captured := io.StringIO("text"))
    got, _ = carried(captured)
    assert got is not captured and got.getvalue() == "text"


def test_only_singletons_have_names():
    assert [singletons.name_of(value) for value in (sys.argv, sys.modules)] == [("sys", "argv"), ("sys", "modules")]
    assert not any(map(singletons.name_of, [list(sys.argv), None, 1, object(), argparse.Namespace(), os, int]))


def test_a_librarys_instance_is_the_receivers_and_a_call_brings_its_settings(library):
    sender = library()
    sender.engine.level, sender.engine._handle = 3, 4
    result, call = (values.dump((sender.engine, sender.NOTHING), make) for make in (values.Pickler, CallPickler))
    receiver = library()
    assert values.load(*result) == (receiver.engine, receiver.NOTHING) and not vars(receiver.engine)
    assert vars(values.load(*call)[0]) == {"level": 3}


def test_settings_what_is_made_on_demand_and_the_projects_objects_are_copied(library):
    module = library()
    module.start()
    assert not singletons.name_of(module.options) and not singletons.name_of(module.started)
    assert not singletons.name_of(library("project").engine)


def test_a_bare_object_keeps_its_identity_there_and_back(monkeypatch):
    sent, other, here = object(), object(), singletons._markers
    bodies = [values.dump_whole(value) for value in (sent, sent, other)]
    monkeypatch.setattr(singletons, "_markers", singletons._Markers())
    first, second, third = map(values.load, bodies)
    assert first is second and first not in (sent, third)
    body = values.dump_whole(first)
    monkeypatch.setattr(singletons, "_markers", here)
    assert values.load(body) is sent


def test_bare_objects_that_nobody_holds_are_forgotten():
    body = values.dump_whole(kept := object())
    for _ in range(3000):
        values.dump(object())
    assert len(singletons._markers._objects) < 2000 and values.load(body) is kept


def test_what_is_kept_needs_nothing_of_ours():
    body, _ = values.dump_checkpoint((random.random, object()))
    assert b"remote" not in body and values.load(body)[0]() == values.load(body)[0]()
