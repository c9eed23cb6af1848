"""Commands in containers, on real Podman."""

from contextlib import closing

import psutil
import pytest

from remote.resources import MIB, UNIT
from tests.support.commands import Commands
from tests.support.faults import signal_all
from tests.support.hosts import Network
from tests.support.podman import Podman
from tests.support.waiting import until

BYSTANDER = "xparl-bystander"
FOR_EVER = "echo ready; sleep 600"


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    with Network(tmp_path_factory.mktemp("net")) as network:
        yield network.host("node")


@pytest.fixture(scope="module")
def podman(host):
    podman = Podman(host)
    try:
        podman("run", "--detach", "--stop-timeout=0", f"--name={BYSTANDER}", "box", "sleep", "3600")
        yield podman
    finally:
        host.xparl("stop", check=False)
        podman("rm", "--force", "--all")
        until(lambda: not host.processes(), "Podman's helpers to end")
        podman.remove_cgroups()


@pytest.fixture(scope="module")
def commands(host, podman):
    host.start("--cpu_num", 2, env={"ftp_proxy": "ftp://ann:hush@127.0.0.1:9"})
    with closing(Commands(host, "127.0.0.1:6006")) as commands:
        yield commands


def assert_only_the_bystander_is_left(podman):
    assert podman("ps", "--all", "--format", "{{.Names}} {{.State}}").startswith(f"{BYSTANDER} Up")
    assert podman.containers() == [BYSTANDER]


def started(commands, script=FOR_EVER, **options):
    job = commands.submit("sh", "-c", script, image="box", **options)
    commands.until_said(job, "ready")
    return job


def keeper_of(commands, job):
    return commands.machine.process(until(lambda: commands.explain(job).job.pid)).parent()


def test_it_has_its_files_and_variables_and_no_secret_is_an_argument(commands, podman, tmp_path):
    (tmp_path / "input").write_text("shipped")
    shown = '"$0" "$KEY" "$XPARL_ITEM" "$HOME" "$OMP_NUM_THREADS" "$XPARL_JOB_TOKEN"'
    script = f"cat input > output; printf '%s|' {shown}; exit 3"
    env = {"KEY": "hush hush", "HOME": "/elsewhere"}
    job = commands.submit(
        "sh", "-c", script, "--a b", image="box", files=[tmp_path / "input"], env=env, item="two\nlines"
    )
    assert (commands.wait(job).exit_code, commands.files(job)) == (3, {"output": b"shipped"})
    *seen, token, _ = commands.output(job).split("|")
    assert seen == ["--a b", "hush hush", "two\nlines", "/elsewhere", "1"]
    assert token and token not in podman.calls() and "hush" not in podman.calls()
    assert_only_the_bystander_is_left(podman)


def test_the_submitters_folder_is_mounted_at_its_own_path(commands, host):
    (folder := host.project / 'a, "b":c=d').mkdir()
    said = commands.run("sh", "-c", "pwd; touch made; echo $MINE", image="box", cwd=folder, environment={"MINE": "1"})
    assert said == f"{folder}\n\n" and (folder / "made").exists()


def test_it_is_held_to_its_cpus_and_memory(commands):
    version_1 = "cpu/cpu.cfs_quota_us cpu/cpu.cfs_period_us memory/memory.limit_in_bytes"
    script = f"cd /sys/fs/cgroup; cat cpu.max memory.max || cat {version_1}"
    limits = commands.run("sh", "-c", script, image="box", resources={"cpu": UNIT // 2, "memory": 32 * MIB})
    quota, period, memory = map(int, limits.split())
    assert (quota / period, memory) == (0.5, 32 * MIB)
    job = commands.wait(commands.submit("tail", "/dev/zero", image="box", resources={"memory": 32 * MIB}))
    assert job.state == "failed" and "max_memory of 32 MiB" in job.reason


def test_the_data_image_fills_data_first(commands, podman):
    podman.image("filler", 'CMD ["sh", "-c", "sleep 0.3; echo $XPARL_ITEM > /data/set"]')
    script = "cat /data/set; echo /data/*"
    said = commands.run("sh", "-c", script, image="box", data_image="filler", item="seven")
    assert said == "seven\n/data/built-in /data/set\n"
    assert podman("volume", "ls", "--quiet") == ""
    assert_only_the_bystander_is_left(podman)


def test_a_failed_data_image_keeps_the_command_from_running(commands, podman):
    podman.image("broken", 'CMD ["sh", "-c", "exit 4"]')
    job = commands.wait(commands.submit("echo", "ran", image="box", data_image="broken"))
    assert job.state == "failed" and "data image exited with code 4" in job.reason and not commands.output(job.id)
    assert_only_the_bystander_is_left(podman)


def test_an_image_that_is_absent_or_looks_like_an_option_fails_clearly(commands):
    job = commands.wait(commands.submit("true", image="absent"))
    assert job.exit_code == 125 and "absent" in commands.output(job.id, 2)
    assert "'--help' is no image name" in commands.wait(commands.submit("box", "true", image="--help")).reason


def test_a_short_name_that_podman_cannot_resolve_is_docker_hubs_and_no_proxy_is_passed_in(commands, podman):
    assert commands.run("sh", "-c", "echo $USER $ftp_proxy", image="team/published") == "root\n"
    assert "docker.io/team/published" in podman.calls() and "docker.io/box" not in podman.calls()


def test_a_cancelled_container_is_warned_once_and_then_removed(commands, podman):
    job = started(commands, "trap 'echo warned' TERM; echo ready; while :; do sleep 0.1; done")
    commands.cancel(job)
    assert (commands.wait(job).state, commands.output(job)) == ("cancelled", "ready\nwarned\n")
    assert_only_the_bystander_is_left(podman)


def test_a_data_container_past_the_time_limit_is_removed(commands, podman):
    podman.image("slow", 'CMD ["sleep", "600"]')
    assert "time limit" in commands.wait(commands.submit("true", image="box", data_image="slow", time_limit_s=3)).reason
    assert_only_the_bystander_is_left(podman)


def test_with_its_keeper_killed_the_grant_is_held_until_the_container_is_removed(commands, podman):
    job = started(commands)
    with podman.failing("rm"):
        before = podman.calls().count("rm --force")
        keeper_of(commands, job).kill()
        until(lambda: podman.calls().count("rm --force") >= before + 2, "a second try")
        assert commands.explain(job).job.state == "running"
    assert commands.wait(job).state == "failed"
    assert_only_the_bystander_is_left(podman)


def test_the_keeper_removes_the_container_of_a_killed_worker(commands, podman, host):
    job = started(commands, cwd=host.project)
    (worker,) = host.daemons("worker")
    worker.kill()
    until(lambda: podman.containers() == [BYSTANDER], "the container's removal")
    host.xparl("connect", "--address", host.address, "--cpu_num", 2)
    assert commands.wait(job).state == "failed"


def test_the_next_worker_removes_the_container_of_a_killed_worker_and_keeper(commands, podman, host):
    job = started(commands, cwd=host.project)
    doomed = [*host.daemons("worker"), keeper_of(commands, job)]
    for action in (psutil.Process.suspend, psutil.Process.kill):
        signal_all(doomed, action)
    assert len(podman.containers()) == 2
    host.xparl("connect", "--address", host.address, "--cpu_num", 2)
    assert_only_the_bystander_is_left(podman)


def test_a_worker_whose_engine_fails_says_so_and_leaves_another_workers_container_alone(commands, podman, host):
    job = started(commands)
    with podman.failing("info"):
        done = host.xparl("connect", "--address", host.address, "--cpu_num", 8)
    assert "`podman info` failed (told to fail)" in done.stdout + done.stderr
    assert len(podman.containers()) == 2
    waiting = commands.explain(commands.submit("true", image="box", resources={"cpu": 8 * UNIT})).job
    assert waiting.state == "queued"
    commands.cancel(job)
    commands.wait(job)


@pytest.mark.long
def test_the_worker_holds_a_container_to_its_memory_where_podman_cannot(commands, podman, host):
    with podman.without_controllers():
        host.xparl("connect", "--address", host.address, "--cpu_num", 16)
    job = commands.wait(commands.submit("sleep", "600", image="box", resources={"cpu": 16 * UNIT, "memory": MIB}))
    assert "over its max_memory of 1 MiB" in job.reason and "was killed for using" in job.reason
