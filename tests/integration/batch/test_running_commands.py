"""What a command finds when it starts, and how its end is told."""

import os
import signal
import socket
import sys
from contextlib import closing

import psutil
import pytest

from remote.exceptions import ClusterError
from remote.protocol import messages as m
from remote.resources import MIB, UNIT
from tests.support.commands import Commands
from tests.support.faults import signal_all
from tests.support.gpus import FakeGpu, Gpus
from tests.support.machine import Machine
from tests.support.waiting import is_running, until, until_gone


@pytest.fixture(scope="module")
def commands(tmp_path_factory):
    machine = Machine(tmp_path_factory.mktemp("commands"), env={"OF_WORKER": "yes", "OMP_NUM_THREADS": "9"})
    with closing(machine):
        machine.start("--cpu_num", 4)
        with closing(Commands(machine)) as commands:
            yield commands


def variables(commands, **options):
    return dict(entry.split("=", 1) for entry in commands.run("env", "-0", **options).split("\0")[:-1])


def test_arguments_arrive_as_they_are(commands):
    odd = ["a b", "$HOME;`id`", "'\"", "-n", "", "*", "é\udcff"]
    assert commands.run("printf", r"%s\n", *odd).splitlines() == odd


def test_it_starts_with_nothing_of_the_workers_open_ignored_or_blocked(commands):
    assert commands.run("ls", "/proc/self/fd").split() == ["0", "1", "2", "3"]  # the last is the listing's own
    assert commands.run("readlink", "/proc/self/fd/0") == "/dev/null\n"
    masks = commands.run("grep", "-E", "^Sig(Ign|Blk)", "/proc/self/status").split()[1::2]
    assert [int(mask, 16) & 0x7FFFFFFF for mask in masks] == [0, 0]


def test_in_a_private_folder_it_has_the_workers_variables(commands):
    env = variables(commands, item="a b", env={"MKL_NUM_THREADS": "5"}, resources={"cpu": 2 * UNIT})
    assert (env["OF_WORKER"], env["OMP_NUM_THREADS"], env["MKL_NUM_THREADS"]) == ("yes", "5", "5")
    assert variables(commands, resources={"cpu": 2 * UNIT})["OMP_NUM_THREADS"] == "2"
    assert (env["XPARL"], env["XPARL_ITEM"], env["XPARL_ATTEMPT"]) == ("True", "a b", "1")
    assert env["PWD"].endswith(f"/{env['XPARL_JOB_ID']}/files") and int(env["XPARL_PORT"])


def test_in_the_submitters_folder_it_has_their_variables_less_token_and_gpus(commands, tmp_path):
    theirs = {"A": "1", "B": "1", "OMP_NUM_THREADS": "7", "XPARL_TOKEN": "secret", "CUDA_VISIBLE_DEVICES": "3"}
    theirs |= {"SLURM_NTASKS": "4", "MASTER_PORT": "29501"}
    env = variables(commands, cwd=tmp_path, environment=theirs, env={"B": "2", "CUDA_VISIBLE_DEVICES": "4"})
    assert (env["A"], env["B"], env["OMP_NUM_THREADS"], env["MKL_NUM_THREADS"]) == ("1", "2", "7", "1")
    assert env["CUDA_VISIBLE_DEVICES"] == "" and not {"XPARL_TOKEN", "OF_WORKER", "SLURM_NTASKS"} & set(env)
    assert env["MASTER_PORT"] == "29501"
    assert commands.run("pwd", "-P", cwd=tmp_path) == f"{tmp_path}\n"


def test_the_program_is_found_on_the_submitters_path(commands, tmp_path):
    (tmp_path / "mine").write_text("#!/bin/sh\necho found")
    (tmp_path / "mine").chmod(0o755)
    assert commands.run("mine", cwd="/", environment={"PATH": str(tmp_path)}) == "found\n"


def test_what_it_wrote_or_changed_stays(commands, tmp_path):
    for name in ("kept", "changed"):
        (tmp_path / name).write_text("old")
    job = commands.submit("sh", "-c", "cp kept copy; printf new > changed", files=list(tmp_path.iterdir()))
    assert commands.wait(job).state == "succeeded"
    assert commands.files(job) == {"changed": b"new", "copy": b"old"}


def test_exit_code_and_signal_are_recorded(commands):
    job = commands.wait(commands.submit("sh", "-c", "echo why >&2; exit 3"))
    assert (job.state, job.exit_code, job.signal, commands.explain(job.id).stderr) == ("failed", 3, None, "why")
    job = commands.wait(commands.submit("sh", "-c", "kill -USR1 $$"))
    assert (job.state, job.exit_code, job.signal) == ("failed", None, signal.SIGUSR1)


@pytest.mark.parametrize(
    ("text", "mode", "code", "why"),
    [
        (None, 0, 127, "command not found"),
        ("#!/bin/sh", 0o644, 126, "Permission denied"),
        ("echo no", 0o755, 126, "no #! line"),
        ("#!/no/such/shell", 0o755, 126, "interpreter"),
    ],
)
def test_a_program_that_cannot_run_says_why(commands, tmp_path, text, mode, code, why):
    if text:
        (tmp_path / "it").write_text(text)
        (tmp_path / "it").chmod(mode)
    job = commands.wait(commands.submit("./it", cwd=tmp_path))
    line = commands.output(job.id, 2)
    assert (
        (job.state, job.exit_code) == ("failed", code) and line.startswith("xparl: cannot run './it'") and why in line
    )


def test_a_missing_folder_is_named_with_its_host_and_the_fix(commands, tmp_path):
    job = commands.wait(commands.submit("true", cwd=tmp_path / "absent", retries=2))
    assert (job.state, job.attempts) == ("failed", 1)
    assert all(part in job.reason for part in (str(tmp_path / "absent"), job.hostname, "--files"))


def test_each_attempt_knows_its_number_and_where_its_output_starts(commands):
    job = commands.wait(commands.submit("sh", "-c", "echo try $XPARL_ATTEMPT; [ $XPARL_ATTEMPT = 2 ]", retries=3))
    assert (job.state, commands.output(job.id)) == ("succeeded", "try 1\ntry 2\n")
    assert commands.output(job.id, offset=commands.explain(job.id).log_offset) == "try 2\n"


def test_a_retry_finds_the_files_of_the_last_attempt(commands, tmp_path):
    (tmp_path / "in").write_text("shipped\n")
    script = "echo $XPARL_ATTEMPT | tee -a in > try$XPARL_ATTEMPT; [ $XPARL_ATTEMPT = 2 ]"
    job = commands.wait(commands.submit("sh", "-c", script, files=[tmp_path / "in"], retries=1))
    assert commands.files(job.id) == {"in": b"shipped\n1\n2\n", "try1": b"1\n", "try2": b"2\n"}


def test_what_it_left_running_ends_with_it(commands):
    pid = int(commands.run("sh", "-c", "setsid sleep 600 & echo $!"))
    assert not psutil.pid_exists(pid)


def test_a_job_that_ignores_sigterm_past_its_time_limit_is_killed_and_the_next_starts(commands):
    whole = {"cpu": 4 * UNIT}
    stubborn = commands.submit("sh", "-c", "trap '' TERM; sleep 600", time_limit_s=1, resources=whole)
    following = commands.submit("true", resources=whole)
    assert commands.wait(following).state == "succeeded"
    job = commands.explain(stubborn).job
    assert (job.state, job.signal) == ("failed", signal.SIGKILL) and "time limit of 1 s" in job.reason


def test_a_job_past_its_time_limit_has_failed_even_if_it_exits_with_0(commands):
    job = commands.wait(commands.submit("sh", "-c", "trap 'exit 0' TERM; sleep 600 & wait", time_limit_s=2))
    assert (job.state, job.exit_code) == ("failed", 0) and "time limit" in job.reason


def test_a_cancelled_job_may_save_its_work_though_its_shell_dies_at_once(commands):
    inner = "trap 'sleep 0.3; echo saved > state; exit' TERM; echo ready; while :; do sleep 0.1; done"
    job = commands.submit("sh", "-c", 'sh -c "$0"; true', inner)
    commands.until_said(job, "ready")
    commands.cancel(job)
    assert commands.wait(job).state == "cancelled"
    assert commands.files(job) == {"state": b"saved\n"}


def test_a_job_over_its_max_memory_is_killed(commands):
    source = "import time; data = b'x' * (200 << 20); time.sleep(600)"
    job = commands.wait(commands.submit(sys.executable, "-c", source, resources={"memory": 50 * MIB}))
    assert job.state == "failed" and "max_memory of 50 MiB" in job.reason


def test_inspection_finds_its_server_and_sends_it_no_signal(commands, tmp_path):
    source = """if True:
        import os, socket, time
        print(os.environ["XPARL_PORT"], "ready", flush=True)
        while not os.path.exists("go"): time.sleep(0.02)
        socket.create_server(("127.0.0.1", int(os.environ["XPARL_PORT"]))).accept()
    """
    job = commands.submit(sys.executable, "-c", source, cwd=tmp_path)
    commands.until_said(job, "ready")
    activity = commands.ask_worker(m.Inspect(job), m.Activity)
    assert activity.memory > MIB and not activity.serving_port
    with pytest.raises(ClusterError, match="stacks are for actors"):
        commands.ask_worker(m.Inspect(job, stack=True), m.Activity)
    (tmp_path / "go").touch()
    port = until(lambda: commands.ask_worker(m.Inspect(job), m.Activity).serving_port)
    assert port == int(commands.output(job).split()[0])
    socket.create_connection(("127.0.0.1", port)).close()
    assert commands.wait(job).state == "succeeded"


def test_a_command_can_make_actors_on_its_own_cluster(commands, tmp_path):
    (tmp_path / "main.py").write_text(
        "import remote\n"
        "@remote.remote_class\n"
        "class Echo:\n"
        "    def say(self): return 'from an actor'\n"
        "remote.connect()\n"
        "echo = Echo()\n"
        "print(echo.say(), remote.info(echo).id)\n"
    )
    theirs = {"PYTHONPATH": commands.machine.env["PYTHONPATH"], "XPARL_HOME": str(tmp_path / "no tokens")}
    said, _, actor = commands.run(sys.executable, "main.py", cwd=tmp_path, environment=theirs).strip().rpartition(" ")
    assert said == "from an actor" and commands.explain(actor).job.kind == "actor"


def test_a_killed_keeper_leaves_no_process_and_no_shipped_file(commands, tmp_path):
    (tmp_path / "in").write_text("text")
    job = commands.submit("sh", "-c", "cp in out; setsid sleep 600 & echo $$ $! ready; wait", files=[tmp_path / "in"])
    commands.until_said(job, "ready")
    shell, sleeper = (psutil.Process(int(pid)) for pid in commands.output(job).split()[:2])
    assert until(lambda: commands.explain(job).job.pid) == shell.pid
    os.kill(shell.ppid(), signal.SIGKILL)
    assert commands.wait(job).state == "failed"
    assert not is_running(shell) and not is_running(sleeper)
    assert commands.files(job) == {"out": b"text"}


def test_live_commands_share_neither_a_gpu_nor_a_port_of_the_range(machines, tmp_path):
    machine = machines("machine", env=Gpus(tmp_path / "gpus", [FakeGpu(), FakeGpu()]).env)
    first = 21000 + os.getpid() % 3000 * 3  # below the ports that the kernel hands out; the worker takes one of three
    machine.start("--cpu_num", 1, "--gpu_num", 2, "--port_range", f"{first}-{first + 2}")
    with closing(Commands(machine)) as commands:
        script = "echo $CUDA_VISIBLE_DEVICES $XPARL_PORT ready; exec sleep 600"
        jobs = [commands.submit("sh", "-c", script, resources={"cpu": 0, "gpu": UNIT}) for _ in range(2)]
        for job in jobs:
            commands.until_said(job, "ready")
        gpus, ports = zip(*(map(int, commands.output(job).split()[:2]) for job in jobs), strict=True)
        assert sorted(gpus) == [0, 1] and len(set(ports) & set(range(first, first + 3))) == 2
        assert [until(lambda job=job: commands.explain(job).job.gpus) for job in jobs] == [[gpu] for gpu in gpus]
        third = commands.wait(commands.submit("sh", "-c", "echo ${XPARL_PORT-none}")).id
        assert commands.output(third) == "none\n" and "--port_range is in use" in commands.output(third, 2)
        source = "import remote; remote.connect(); remote.remote_class(type('Idle', (), {}))()"
        assert f"every port in {first}-{first + 2} is in use" in machine.script(source, check=False).stderr
        commands.cancel(jobs[0])
        commands.wait(jobs[0])
        assert int(commands.run("sh", "-c", "echo $XPARL_PORT")) == ports[0]


def test_a_command_ends_when_its_worker_and_keeper_are_killed_together(machine):
    machine.start("--cpu_num", 1)
    with closing(Commands(machine)) as commands:
        job = commands.submit("sh", "-c", "sleep 600 & echo ready; wait")
        commands.until_said(job, "ready")
        shell = psutil.Process(until(lambda: commands.explain(job).job.pid))
    family, doomed = [shell, *shell.children()], [*machine.daemons("worker"), shell.parent()]
    for action in (psutil.Process.suspend, psutil.Process.kill):
        signal_all(doomed, action)
    assert len(family) == 2
    until_gone(family)


def test_a_command_that_is_stuck_before_it_starts_can_be_cancelled(machine):
    machine.start("--cpu_num", 1)
    with closing(Commands(machine)) as commands:
        variables = {"PATH": os.defpath}
        first = commands.wait(commands.submit("true", cwd="/", environment=variables))
        (stored,) = machine.home.glob("hosts/*/*/**/bundles/*")
        stored.unlink()
        os.mkfifo(stored)  # opening it hangs, as on a file server that is down
        job = commands.submit("true", cwd="/", environment=variables)
        until(lambda: list(stored.parent.parent.glob(f"jobs/{job}/claim.1")), "the job's folder")
        commands.cancel(job)
        assert (first.state, commands.wait(job).state) == ("succeeded", "cancelled")


@pytest.mark.parametrize("where", [{}, {"cwd": "/", "environment": {"A": "1"}}], ids=["private", "shared"])
def test_what_python_prints_is_shown_while_it_runs(commands, where):
    job = commands.submit(sys.executable, "-S", "-c", "import time; print('epoch 1'); time.sleep(600)", **where)
    try:
        commands.until_said(job, "epoch 1")
    finally:
        commands.cancel(job)


def test_a_job_can_ask_for_buffered_output(commands):
    assert variables(commands, env={"PYTHONUNBUFFERED": ""})["PYTHONUNBUFFERED"] == ""
