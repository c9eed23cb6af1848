"""The names in an earlier release's pickles lead to today's objects. tests/stored has real pickles."""

import importlib
import pickle

import pytest

from remote.pickle_migration import MOVED


@pytest.mark.parametrize(("old", "name"), [(old, name) for old, names in MOVED.items() for name in names])
def test_plain_pickle_finds_what_has_moved(old, name):
    found = pickle.loads(f"cremote.{old}\n{name}\n.".encode())
    assert (found.__module__, found.__name__) == (f"remote.{MOVED[old][name]}", name)


@pytest.mark.parametrize("old", ["wire", "wire.host", "many.work", "client.options"])
def test_a_module_that_cloudpickle_named_by_chance_loads_as_empty(old):
    assert not [value for value in vars(importlib.import_module(f"remote.{old}")).values() if callable(value)]


def test_an_old_module_has_only_the_names_that_pickles_need():
    assert not hasattr(importlib.import_module("remote.wire.values"), "dump")


@pytest.mark.parametrize("name", ["remote.nothing", "remote.client.nothing", "json.wire"])
def test_other_missing_modules_stay_missing(name):
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module(name)
