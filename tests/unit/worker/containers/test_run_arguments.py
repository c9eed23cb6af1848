"""The parts of an engine's command line that need Docker or a GPU to be tried for real."""

import csv
import json
import os
import pwd
from pathlib import Path

import pytest

from remote.protocol.records import Command, Gpu, Grant
from remote.resources import GIB, UNIT
from remote.worker.containers import engine_abilities, run_arguments
from remote.worker.containers.engine_abilities import Abilities
from remote.worker.containers.run_arguments import plan

GPUS = [Gpu(1, "GPU-aa", "A40", 1), Gpu(3, "GPU-bb", "A40", 1)]
ROOTFUL, ROOTLESS = Abilities(), Abilities(rootless=True)


def planned(engine, gpus=(), abilities=ROOTFUL, env=(), **command):
    command = Command(**{"argv": (b"true",), "image": "box", **command})
    made = plan(
        Path(f"/records/xparl-1.{engine}"),
        abilities,
        command,
        Grant("w", UNIT, GIB),
        gpus,
        dict(env),
        "/here",
        "/work",
    )
    variables = dict(line.split("=", 1) for line in made.env_file.decode().splitlines())
    assert variables.pop("PYTHONUNBUFFERED") == "1"
    return made.container, variables


def of_gpus(variables):
    return {name: value for name, value in variables.items() if name.endswith("_VISIBLE_DEVICES")}


def values(argv, flag):
    return [word.decode().partition("=")[2] for word in argv if word.startswith(f"{flag}=".encode())]


def test_docker_gets_the_gpus_by_uuid_in_one_csv_field():
    container, variables = planned("docker", GPUS)
    assert list(csv.reader(values(container.run, "--gpus"))) == [["device=GPU-aa,GPU-bb"]]
    assert of_gpus(variables) == {"CUDA_VISIBLE_DEVICES": "0,1", "NVIDIA_VISIBLE_DEVICES": "GPU-aa,GPU-bb"}


def test_podman_gets_the_gpus_as_cdi_devices_by_uuid_where_the_specification_has_it(monkeypatch, tmp_path):
    monkeypatch.setattr(run_arguments, "CDI_FOLDERS", [tmp_path / "absent", tmp_path])
    (tmp_path / "nvidia.yaml").write_text('devices:\n- name: "1"\n- name: GPU-aa\n- name: "3"\n')
    container, variables = planned("podman", GPUS)
    assert values(container.run, "--device") == ["nvidia.com/gpu=GPU-aa", "nvidia.com/gpu=3"]
    assert of_gpus(variables) == {"CUDA_VISIBLE_DEVICES": "0,1", "NVIDIA_VISIBLE_DEVICES": "void"}


@pytest.mark.parametrize("engine", ["podman", "docker"])
def test_without_a_grant_no_gpu_can_be_asked_for(engine):
    container, variables = planned(engine, env={b"NVIDIA_VISIBLE_DEVICES": b"all"})
    assert not values(container.run, "--gpus") + values(container.run, "--device")
    assert of_gpus(variables) == {"CUDA_VISIBLE_DEVICES": "", "NVIDIA_VISIBLE_DEVICES": "void"}
    filling = planned(engine, GPUS, data_image="data")[0].fill_data
    assert not values(filling, "--gpus") + values(filling, "--device")
    assert "NVIDIA_VISIBLE_DEVICES=void" in values(filling, "--env")


def test_it_runs_as_the_workers_user_under_either_kind_of_engine(monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    monkeypatch.setattr(os, "getegid", lambda: 50)
    monkeypatch.setattr(os, "getgroups", lambda: [50, 7, 60])
    monkeypatch.setattr(pwd, "getpwuid", lambda uid: pwd.struct_passwd(["ann" if uid else "root", *[""] * 6]))
    container, variables = planned("docker")
    assert (values(container.run, "--user"), values(container.run, "--group-add")) == (["1000:50"], ["7", "60"])
    assert (variables["USER"], variables["LOGNAME"], variables["HOME"]) == ("ann", "ann", "/tmp")
    assert planned("docker", env={b"HOME": b"/work"})[1]["HOME"] == "/work"
    container, variables = planned("podman", abilities=ROOTLESS._replace(keeps_groups=True))
    assert (values(container.run, "--user"), values(container.run, "--group-add")) == (["0:0"], ["keep-groups"])
    assert variables["USER"] == "root" and "HOME" not in variables


@pytest.mark.parametrize(("address", "inside"), [("127.0.0.1:6006", "10.0.0.7:6006"), ("10.0.0.1:80", "10.0.0.1:80")])
def test_rootless_docker_publishes_the_port_and_reaches_the_master_from_outside(address, inside):
    env = {b"XPARL_ADDRESS": address.encode(), b"XPARL_JOB_IP": b"10.0.0.7", b"XPARL_PORT": b"4000"}
    container, variables = planned("docker", abilities=ROOTLESS, env=env)
    assert (values(container.run, "--network"), values(container.run, "--publish")) == (["bridge"], ["4000:4000"])
    assert variables["XPARL_ADDRESS"] == inside
    for container, variables in (planned("docker", env=env), planned("podman", abilities=ROOTLESS, env=env)):
        assert (values(container.run, "--network"), variables["XPARL_ADDRESS"]) == (["host"], address)


def podman_info(rootless, version, *controllers):
    security, runtime = {"rootless": rootless}, {"name": "runc"}
    return {
        "host": {
            "security": security,
            "cgroupVersion": version,
            "cgroupControllers": controllers,
            "ociRuntime": runtime,
        }
    }


@pytest.mark.parametrize(
    ("info", "flags"),
    [
        (podman_info(False, "v1"), ["--cpus", "--memory"]),
        (podman_info(True, "v2", "cpu", "memory", "pids"), ["--cpus", "--memory"]),
        (podman_info(True, "v2", "memory", "pids"), ["--memory"]),
        (podman_info(True, "v1", "cpu", "memory"), []),
        ({"SecurityOptions": ["name=rootless"], "CpuCfsQuota": False, "MemoryLimit": True}, ["--memory"]),
    ],
)
def test_only_the_limits_that_the_engine_can_set_are_asked_for(info, flags):
    abilities = engine_abilities.read(json.dumps(info))
    run = planned("podman", abilities=abilities)[0].run
    assert [flag for flag in ("--cpus", "--memory") if values(run, flag)] == flags
    assert bool(engine_abilities.remarks("podman", abilities)) == ("--cpus" not in flags)


@pytest.mark.parametrize(("said", "why"), [('{"ServerErrors": ["no daemon"]}', "no daemon"), ("[]", "cannot be read")])
def test_an_engine_that_exits_with_0_may_still_not_work(said, why):
    with pytest.raises(ValueError, match=why):
        engine_abilities.read(said)


def test_only_podman_needs_help_and_only_with_short_names():
    assert planned("podman", image="a/b:1.0", data_image="c:2.0")[0].fetch[-2:] == [b"a/b:1.0", b"c:2.0"]
    assert not planned("docker", image="a/b")[0].fetch
    assert not any(planned("podman", image=name)[0].fetch for name in ("a.org/b", "a:5000/b", "localhost/b"))


@pytest.mark.parametrize("field", ["image", "data_image"])
@pytest.mark.parametrize("name", ["-v", "--rm", "two words", "box\n"])
def test_what_is_no_image_name_is_refused(field, name):
    with pytest.raises(ValueError, match="no image name"):
        planned("docker", **{field: name})
