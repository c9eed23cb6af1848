"""The parts of an engine's command line that need Docker or a GPU to be tried for real."""

import csv
import os
from pathlib import Path

import pytest

from remote.wire.records import Card, Command, Grant
from remote.worker.container_plan import plan

CARDS = [Card(1, "GPU-aa", "A40", 1), Card(3, "GPU-bb", "A40", 1)]


def planned(engine, cards=(), rootless=False, env=(), **command):
    command = Command(**{"argv": (b"true",), "image": "box", **command})
    made = plan(Path(f"/records/xparl-1.{engine}"), rootless, command, Grant("w"), cards, dict(env), "/here", "/work")
    variables = dict(line.split("=", 1) for line in made.env_file.decode().splitlines())
    assert variables.pop("PYTHONUNBUFFERED") == "1"
    return made.container, variables


def values(argv, flag):
    return [word.decode().partition("=")[2] for word in argv if word.startswith(f"{flag}=".encode())]


def test_docker_gets_the_cards_by_uuid_in_one_csv_field():
    container, variables = planned("docker", CARDS)
    assert list(csv.reader(values(container.run, "--gpus"))) == [["device=GPU-aa,GPU-bb"]]
    assert variables == {"CUDA_VISIBLE_DEVICES": "0,1", "NVIDIA_VISIBLE_DEVICES": "GPU-aa,GPU-bb"}


def test_podman_gets_the_cards_as_cdi_devices():
    container, variables = planned("podman", CARDS)
    assert values(container.run, "--device") == ["nvidia.com/gpu=1", "nvidia.com/gpu=3"]
    assert variables == {"CUDA_VISIBLE_DEVICES": "0,1", "NVIDIA_VISIBLE_DEVICES": "void"}


@pytest.mark.parametrize("engine", ["podman", "docker"])
def test_without_a_grant_no_card_can_be_asked_for(engine):
    container, variables = planned(engine, env={b"NVIDIA_VISIBLE_DEVICES": b"all"})
    assert not values(container.run, "--gpus") + values(container.run, "--device")
    assert variables == {"CUDA_VISIBLE_DEVICES": "", "NVIDIA_VISIBLE_DEVICES": "void"}
    filling = planned(engine, CARDS, data_image="data")[0].fill_data
    assert not values(filling, "--gpus") + values(filling, "--device")
    assert "NVIDIA_VISIBLE_DEVICES=void" in values(filling, "--env")


def test_files_belong_to_the_workers_user_under_either_kind_of_engine(monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    monkeypatch.setattr(os, "getegid", lambda: 50)
    assert values(planned("docker")[0].run, "--user") == ["1000:50"]
    assert values(planned("docker", rootless=True)[0].run, "--user") == ["0:0"]


@pytest.mark.parametrize("field", ["image", "data_image"])
@pytest.mark.parametrize("name", ["-v", "--rm", "two words", "box\n"])
def test_what_is_no_image_name_is_refused(field, name):
    with pytest.raises(ValueError, match="no image name"):
        planned("docker", **{field: name})
