"""`start`, `connect`, `status` and `stop`."""

import json
import os
import shutil
import signal
import socket
import stat
import sys

import psutil
import pytest

from remote._version import VERSION
from remote.protocol.messages import PROTOCOL
from tests.support.machine import CHECKOUT
from tests.support.ports import free_port
from tests.support.refusal import refusal
from tests.support.waiting import is_running, until, until_gone

START = "start", "--host", "127.0.0.1", "--port"
EVALUATE = """
    import os, sys, psutil, remote

    @remote.remote_class
    class Evaluator:
        def evaluate(self, expression):
            return eval(expression, {"os": os, "sys": sys, "psutil": psutil})

    remote.connect()
    print(Evaluator().evaluate(sys.argv[1]))
"""


def in_a_job(machine, expression, **options):
    return machine.script(EVALUATE, expression, **options).stdout.strip()


def test_start_says_how_to_join_and_stop_ends_it_all(machine):
    port = free_port()
    said = machine.xparl(*START, port, "--cpu-num", 2, "--max-jobs", 3).stdout
    assert f"xparl connect --address 127.0.0.1:{port}" in said and "offers 2 CPUs and 0 GPUs" in said
    assert "That address is loopback" in said and "xparl login" not in said
    assert machine.status()["workers"][0]["slots"]["total"] == 3
    assert "already runs there" in refusal(machine, *START, port)
    assert "Stopped the master" in machine.xparl("stop").stdout
    until_gone(machine.processes())
    assert machine.xparl("stop").stdout == "No active cluster is found.\n"


def test_without_a_cluster_commands_say_so_and_start_none(machine):
    status = machine.xparl("status", check=False)
    assert (status.returncode, status.stdout) == (1, "No active cluster is found.\n")
    for command in ("connect", "token", "token list", "logs a", "fetch a", "cancel a", "explain a", "stack a"):
        assert refusal(machine, *command.split()).startswith("No active cluster is found.")
    assert "unreachable" in refusal(machine, "status", "--address", f"127.0.0.1:{free_port()}")
    assert refusal(machine, "status", env={"XPARL_ADDRESS": "head:port"}).startswith("XPARL_ADDRESS: an address is")
    assert machine.processes() == []


def test_status_has_parls_first_line_and_the_promised_keys(machine):
    address = machine.start("--cpu_num", 3, monitor=True)
    machine.script("""
        import remote

        @remote.remote_class(name="[red]x", detached=True)
        class Idle:
            pass

        remote.connect()
        Idle()
    """)
    text = machine.xparl("status").stdout
    assert text.startswith(f"# Cluster {address} has 1 used cpus, 2 vacant cpus, 0 used_gpus, 0 vacant_gpus.\n")
    assert "[red]x" in text
    status = machine.printed_status()
    assert status.keys() >= {"address", "monitor_url", "cpu", "gpu", "workers", "clients", "jobs"}
    assert (status["address"], status["cpu"]) == (address, {"total": 3, "free": 2, "booked": 1})
    (worker,), (job,) = status["workers"], status["jobs"]
    assert worker.keys() >= {"id", "hostname", "pid", "state"}
    assert job.keys() >= {"id", "kind", "name", "user", "state", "worker", "pid", "reason"}
    assert (worker["pid"], worker["hostname"]) == (machine.daemons("worker")[0].pid, socket.gethostname())
    assert (job["kind"], job["state"], job["worker"]) == ("actor", "running", worker["id"])
    assert job["pid"] in {process.pid for process in machine.processes()}


def test_parls_flags_and_a_worker_that_joins_later(machine, machines):
    address = machine.start("--gpu_cluster", "--gpu", "")
    assert machine.status()["workers"] == []
    node, token = machines("node"), {"XPARL_TOKEN": machine.token()}
    assert "no token for the cluster" in refusal(node, "connect", "--address", address)
    first = free_port()
    node.xparl("connect", "--address", address, "--log_server_port_range", f"{first}-{first + 20}", env=token)
    assert first <= machine.status()["workers"][0]["port"] <= first + 20

    report = """[os.environ["XPARL"], "XPARL_TOKEN" in os.environ,
        *{one.laddr.port for one in psutil.Process().net_connections() if one.status == "LISTEN"}]"""
    flag, has_token, port = eval(in_a_job(node, report, env=token))
    assert (flag, has_token) == ("True", False) and first <= port <= first + 20

    machine.xparl("stop")
    until_gone(node.processes())


def test_stopping_a_worker_leaves_its_master(machine, machines):
    machine.start("--cpu_num", 0)
    node = machines("node", env={"XPARL_TOKEN": machine.token()})
    node.xparl("connect", "--address", machine.address)
    node.xparl("stop")
    until(lambda: not machine.status()["workers"], "the worker to leave")


def test_bad_flags_are_refused_before_anything_starts(machine):
    for flags, message in [
        ("--cpu_num -1", "not a number of CPUs"),
        ("--cpu_num nan", "not a number of CPUs"),
        ("--gpu_num 0.5", "neither a whole number nor 'all'"),
        ("--gpu 0,1 --gpu_num 1", "give only one"),
        ("--port_range 9000-8000", "such as 8000-8100"),
        ("--keep soon", "such as '90m'"),
        ("--max_jobs 0", "not in the range"),
        ("--advertise 0.0.0.0", "nobody can reach"),
        ("--advertise ::1", "not an IPv4 address"),
        ("--cpus 2", "cpu_num"),
    ]:
        assert message in refusal(machine, *START, free_port(), *flags.split()), flags
    assert not machine.home.exists()


def test_a_taken_port_is_named_and_nothing_is_left(machine):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        assert f"port {port} is in use" in refusal(machine, *START, port)
    assert machine.processes() == []


@pytest.mark.parametrize(
    ("module", "cause"),
    [
        ("import absent_module", "No module named 'absent_module'"),
        ("import os; os.kill(os.getppid(), 9)", "the worker was killed by signal 9 while starting"),
    ],
)
def test_start_fails_with_the_cause_if_its_worker_does(machine, module, cause):
    machine.write("heavy.py", module)
    env = {"PYTHONPATH": f"{CHECKOUT}:."}
    assert cause in refusal(machine, *START, free_port(), "--preload", "heavy", env=env)
    until_gone(machine.processes())


def test_an_interrupted_start_leaves_nothing(machine):
    machine.write("slow.py", f"import time; open({str(machine.project / 'began')!r}, 'w'); time.sleep(600)")
    start = machine.spawn("-m", "remote", *START, free_port(), "--preload", "slow", env={"PYTHONPATH": f"{CHECKOUT}:."})
    until((machine.project / "began").exists)
    start.terminate()
    assert "Traceback" not in start.communicate(timeout=60)[1] and start.returncode
    until_gone(machine.processes())


def test_stop_ends_one_cluster_and_spares_a_look_alike_with_a_recorded_pid(machine):
    doomed = machine.start("--cpu_num", 1, monitor=True)
    before = machine.processes()
    spared = machine.start("--cpu_num", 2, monitor=True)
    message = refusal(machine, "status")
    assert doomed in message and spared in message

    look_alike = psutil.Process(machine.spawn("-c", "input()", "-m", "remote.launch.daemon", "master").pid)
    paths = list(machine.home.glob("hosts/*/daemons/master-*.json"))
    record = next(
        record for record in map(json.loads, (path.read_text() for path in paths)) if record["address"] == doomed
    )
    paths[0].with_name(f"master-{look_alike.pid}.json").write_text(json.dumps(record | {"pid": look_alike.pid}))
    paths[0].with_name("worker-1.json").write_text("{cut sho")

    machine.xparl("stop", "--port", doomed.partition(":")[2])
    until_gone(before)
    assert is_running(look_alike)
    assert (machine.printed_status()["address"], in_a_job(machine, "1 + 1")) == (spared, "2")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_in_the_foreground_it_logs_to_the_terminal_and_a_signal_stops_it(machine, number):
    start = machine.spawn("-m", "remote", *START, free_port(), "--foreground", "--debug")
    assert start.stdout.readline().startswith("The cluster is running")
    token = machine.token()
    assert in_a_job(machine, "1 + 1") == "2"
    start.send_signal(number)
    stdout, stderr = start.communicate(timeout=60)
    assert start.returncode == 0 and "has joined" in stderr and "DEBUG" in stderr
    assert token.rpartition("-")[2] not in stdout + stderr
    until_gone(machine.processes())


def test_a_foreground_worker_exits_when_its_master_is_stopped(machine, machines):
    machine.start("--cpu_num", 0)
    node = machines("node", env={"XPARL_TOKEN": machine.token()})
    worker = node.spawn("-m", "remote", "connect", "--address", machine.address, "--foreground")
    assert "offers" in worker.stdout.readline()
    machine.xparl("stop")
    assert worker.wait(60) == 0


def test_state_is_private_even_in_an_open_home_and_state_dir_moves_it(machine):
    machine.home.mkdir(mode=0o755)
    disk = machine.project / "local disk"
    machine.start("--state_dir", "local disk", umask=0, monitor=True)
    source = """
        import os, remote
        remote.connect()
        print(remote.Executor(1, private_folder=True).submit(os.getcwd).result())
    """
    assert machine.script(source).stdout.startswith(str(disk))
    assert list(disk.rglob("master.db")) and not list(machine.home.rglob("master.db"))
    for path in (disk, *machine.home.rglob("*")):
        assert not stat.S_IMODE(path.stat().st_mode) & 0o077, path


def test_preloaded_modules_are_imported_once_for_all_jobs(machine):
    machine.write("heavy.py", "import os; importer = os.getpid()")
    machine.start("--preload", "heavy,colorsys", env={"PYTHONPATH": f"{CHECKOUT}:."})
    question = "[sys.modules['heavy'].importer, 'colorsys' in sys.modules]"
    assert in_a_job(machine, question) == in_a_job(machine, question) and "True" in in_a_job(machine, question)


def test_start_fails_if_xparl_python_is_not_there(machine):
    assert "/absent/python" in refusal(machine, *START, free_port(), env={"XPARL_PYTHON": "/absent/python"})


def test_xparl_python_runs_the_jobs_of_clients_whose_interpreter_is_not_on_the_worker(machine):
    machine.write("python", f'#!/bin/sh\nWRAPPED=yes exec "{sys.executable}" "$@"\n').chmod(0o755)
    machine.start(env={"XPARL_PYTHON": "./python"})
    question = "os.environ.get('WRAPPED')"
    assert in_a_job(machine, question) == "None"
    machine.write("elsewhere/sitecustomize.py", "import sys; sys.executable = '/absent/python'")
    assert in_a_job(machine, question, env={"PYTHONPATH": f"{CHECKOUT}:elsewhere"}) == "yes"


def test_cpus_default_to_what_affinity_allows(machine):
    machine.start(preexec_fn=lambda: os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]))
    assert machine.status()["cpu"]["total"] == 1


def test_a_peer_with_another_protocol_is_told_both_versions(machine):
    machine.start("--cpu_num", 0)
    newer = machine.project / "newer"
    shutil.copytree(CHECKOUT / "remote", newer / "remote", ignore=shutil.ignore_patterns("__pycache__"))
    for name, old, new in (
        ("_version.py", VERSION, "99.0"),
        ("protocol/messages/framing.py", f"PROTOCOL = {PROTOCOL}", "PROTOCOL = 99"),
    ):
        path = newer / "remote" / name
        path.write_text(path.read_text().replace(old, new))
    env = {"PYTHONPATH": str(newer)}
    for message in (
        refusal(machine, "status", env=env),
        refusal(machine, "connect", env=env),
        machine.python("-c", "import remote; remote.connect()", env=env, check=False).stderr,
        machine.xparl("doctor", env=env, check=False).stdout,
    ):
        assert f"xparl {VERSION} (protocol {PROTOCOL})" in message and "xparl 99.0 (protocol 99)" in message
    assert "Fix: install the same release" in message


def test_the_state_folder_and_the_monitors_port_are_remembered(machine):
    port, page = free_port(), free_port()
    machine.start("--cpu_num", 0, "--state_dir", "disk", "--monitor_port", page, port=port, monitor=True)
    token = machine.token()
    machine.xparl("stop")
    (machine.project / "disk").rename(machine.project / "unmounted")
    assert "where it is no longer" in refusal(machine, "start", "--host", "127.0.0.1", "--port", port)
    (machine.project / "unmounted").rename(machine.project / "disk")
    machine.start("--cpu_num", 0, port=port, monitor=True)
    assert (machine.token(), machine.status()["monitor_url"]) == (token, f"http://127.0.0.1:{page}")
