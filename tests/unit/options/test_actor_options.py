import pytest

import remote
from remote.options import actor_options
from remote.resources import GIB, UNIT, Resources


@pytest.mark.parametrize(
    ("given", "nearest"), [("n_gpus", "n_gpu"), ("num_cpus", "n_cpu"), ("max_mem", "max_memory"), ("wiat", "wait")]
)
def test_a_misspelt_option_fails_at_decoration_and_suggests_the_nearest(given, nearest):
    for decorate in (remote.remote_class, remote.remote_class(dict).options):
        with pytest.raises(TypeError, match=f"'{given}'. Did you mean '{nearest}'"):
            decorate(**{given: 1})


@pytest.mark.parametrize(
    "given",
    [{"wait": "no"}, {"n_cpu": -1}, {"n_gpu": 1.5}, {"max_memory": "lots"}, {"gpu_model": "A100"}, {"host": ""},
     {"priority": "urgent"}, {"start_timeout": -1}, {"python": 3.11}, {"cwd": ""}, {"name": "a\nb"},
     {"env": ["A=1"]}, {"env": {"A=B": "1"}}, {"env": {"A": None}}, {"env": {"A": "x" * 70_000}},
     {"max_concurrency": 0}, {"max_concurrency": 1.5}, {"max_restarts": -1},
     {"resources": ["a"]}, {"resources": {"a": -1}}, {"resources": {"a": "1"}}, {"resources": {"a": float("inf")}},
     {"resources": {"a b": 1}}, {"resources": {1: 1}}, {"resources": {"GPU": 1}},
     {"resources": {f"r{n}": 1 for n in range(33)}}, {"if_exists": True, "name": "a"}, {"if_exists": "get"}],
    ids=lambda given: str(given)[:30],
)  # fmt: skip
def test_an_impossible_option_fails_at_decoration_by_name(given):
    with pytest.raises((TypeError, ValueError), match=next(iter(given))):
        remote.remote_class(**given)(dict)


def test_only_a_class_can_be_decorated():
    with pytest.raises(TypeError, match="goes on a class"):
        remote.remote_class(lambda: None)


@pytest.mark.parametrize(
    ("base", "override", "wanted"),
    [
        ({}, {}, Resources(cpu=UNIT)),
        ({"resources": {"b": 0.5, "a": 1, "c": 0}}, {}, Resources(cpu=UNIT, custom=(("a", UNIT), ("b", UNIT // 2)))),
        ({"resources": {"a": 1}}, {"resources": {}}, Resources(cpu=UNIT)),
        ({"n_gpu": 0.5}, {}, Resources(gpu=UNIT // 2)),
        ({"gpu_memory": "8GiB"}, {}, Resources(gpu_memory=8 * GIB)),
        ({"n_gpu": 2, "host": "a"}, {"n_cpu": 4}, Resources(cpu=4 * UNIT, gpu=2 * UNIT, host="a")),
        ({"n_gpu": 1, "gpu_model": "H100"}, {"n_gpu": 0}, Resources(cpu=UNIT)),
        ({"n_cpu": 4, "max_memory": 1024}, {"n_cpu": None}, Resources(cpu=UNIT, memory=GIB)),
    ],
)
def test_what_is_requested(base, override, wanted):
    assert (
        actor_options.resources(actor_options.merge(actor_options.check(base), actor_options.check(override))) == wanted
    )


def test_relative_paths_are_the_clients_and_a_bare_command_or_tilde_the_workers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert actor_options.check({"cwd": "runs", "python": "python3"}) == {
        "cwd": bytes(tmp_path / "runs"),
        "python": b"python3",
    }
    assert actor_options.check({"cwd": "~/runs", "python": "./py"}) == {
        "cwd": b"~/runs",
        "python": bytes(tmp_path / "py"),
    }
