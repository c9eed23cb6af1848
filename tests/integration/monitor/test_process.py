"""The monitor as a process: its port, its death, and its master's."""

import signal
import socket

import psutil
import pytest

from tests.support.ports import free_port, is_free
from tests.support.refusal import refusal
from tests.support.waiting import until, until_gone
from tests.support.web import Visitor


def listening(machine):
    (monitor,) = machine.daemons("monitor")
    return [tuple(one.laddr) for one in monitor.net_connections() if one.status == psutil.CONN_LISTEN]


@pytest.fixture
def taken_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server.getsockname()[1]


def test_it_listens_on_loopback_100_above_the_master_or_else_says_where(machine):
    port = free_port()
    start = "start", "--host", "127.0.0.1", "--port", port, "--cpu_num", 0
    assert f"The monitor is at http://127.0.0.1:{port + 100}.\n" in machine.xparl(*start).stdout
    assert listening(machine) == [("127.0.0.1", port + 100)]
    machine.xparl("stop")
    with socket.create_server(("127.0.0.1", port + 100)):
        assert f"127.0.0.1:{port + 101} (port {port + 100} is not available)" in machine.xparl(*start).stdout
        assert Visitor.printed_by(machine).is_served()


def test_a_master_near_the_last_port_has_a_monitor(machine):
    machine.start("--cpu_num", 0, port=next(filter(is_free, range(65_535, 65_440, -1))), monitor=True)
    assert Visitor.of(machine).is_served()


def test_the_tunnel_that_is_advised_never_leads_to_loopback(head):
    elsewhere = (
        "from remote.system import host; host.machine_id = lambda: 'laptop'; from remote.cli import main; main()"
    )
    assert head.xparl("monitor").stderr.endswith(f" {socket.gethostname()}\n")
    assert head.python("-c", elsewhere, "monitor").stderr.endswith(" HOST\n")


def test_the_given_host_and_port_are_used(machine):
    port = free_port()
    machine.start("--cpu_num", 0, "--monitor-host", "127.0.0.2", "--monitor_port", port, monitor=True)
    assert listening(machine) == [("127.0.0.2", port)]
    assert machine.status()["monitor_url"] == f"http://127.0.0.2:{port}"


def test_start_fails_and_leaves_nothing_if_the_given_port_cannot_be_had(machine, taken_port):
    port = free_port()
    for flags, text in (
        (("--monitor_port", taken_port), f"cannot listen on 127.0.0.1:{taken_port}: address already in use"),
        (("--monitor_port", port), "must differ from the master's port"),
        (("--monitor_port", 65_536), "--monitor_port"),
    ):
        run = machine.xparl("start", "--host", "127.0.0.1", "--port", port, *flags, check=False)
        assert run.returncode and text in run.stderr and "Traceback" not in run.stderr
        assert not machine.processes()


@pytest.mark.parametrize("role", ["monitor", "worker"])
def test_start_leaves_nothing_if_a_daemon_dies_on_its_way_up(machine, role):
    hook = machine.write("hook/sitecustomize.py", f"import os, sys\nif sys.argv[-1] == {role!r}: os._exit(7)")
    env = {"PYTHONPATH": f"{hook.parent}:{machine.env['PYTHONPATH']}"}
    run = machine.xparl("start", "--host", "127.0.0.1", "--port", free_port(), env=env, check=False)
    assert f"the {role} exited with code 7 while starting" in run.stderr
    assert not machine.processes()


def test_a_dead_monitor_is_started_again_and_harms_no_job(machine, program):
    machine.start("--cpu_num", 1, monitor=True)
    visitor, talker = Visitor.of(machine), program(machine, "steady")
    for word in (b"first ", b"second "):
        (monitor,) = until(lambda: machine.daemons("monitor"))
        monitor.kill()
        until_gone([monitor])
        talker.say(word)
        until(visitor.is_served, "a new monitor")
    assert visitor.ask(f"/ui/jobs/{talker.job}/log.txt").body == b"first second "
    assert visitor.get(f"/ui/jobs/{talker.job}")["job"]["attempts"] == 1


_STUCK_WEB = """
    import os, sys, time
    if sys.argv[-1] == "monitor":
        sys.addaudithook(lambda event, args: event == "import" and args[0] == "uvicorn" and stick())
    def stick():
        while os.path.exists(__file__ + ".stuck"):
            time.sleep(3600)
"""


@pytest.mark.long
def test_a_monitor_that_is_frozen_or_half_stuck_is_replaced_and_sound_ones_are_not(machines):
    visited, unvisited, frozen, stuck = every = [machines(name) for name in ("visited", "unvisited", "frozen", "stuck")]
    hook, mark = stuck.write("hook/sitecustomize.py", _STUCK_WEB), stuck.write("hook/sitecustomize.py.stuck", "")
    stuck.env["PYTHONPATH"] += f":{hook.parent}"
    monitors = []
    for machine in every:
        machine.start("--cpu_num", 0, "--worker_timeout", 2, monitor=True)
        monitors += machine.daemons("monitor")
    assert Visitor.of(visited).is_served()
    visitors = [Visitor.of(frozen), Visitor.of(stuck)]
    monitors[2].suspend()
    socket.create_connection(listening(stuck)[0]).close()
    until_gone(monitors[2:], timeout=120)
    mark.unlink()
    for visitor in visitors:
        until(visitor.is_served, "a new monitor")
    assert visited.daemons("monitor") + unvisited.daemons("monitor") == monitors[:2]


def test_in_the_foreground_a_dead_monitor_does_not_end_the_cluster(machine):
    flags = "--host", "127.0.0.1", "--port", free_port(), "--cpu_num", 0, "--foreground"
    start = machine.spawn("-m", "remote", "start", *flags)
    assert "is running" in start.stdout.readline()
    visitor, (monitor,) = Visitor.printed_by(machine), machine.daemons("monitor")
    monitor.kill()
    until_gone([monitor])
    until(visitor.is_served, "a new monitor")
    assert start.poll() is None
    start.terminate()
    assert start.wait(60) == 0
    assert not machine.processes()


def test_it_reports_a_silent_master_and_recovers_with_it(machine):
    machine.start("--cpu_num", 0, monitor=True)
    visitor, (master,) = Visitor.of(machine), machine.daemons("master")
    master.send_signal(signal.SIGSTOP)
    try:
        assert visitor.ask("/api/v1/cluster").status == 503
        assert visitor.ask("/metrics").body.endswith(b"\nxparl_master_up 0.0\n")
        assert visitor.ask("/").status == 200
        assert visitor.ask("/", headers={}).status == 401
    finally:
        master.send_signal(signal.SIGCONT)
    until(visitor.is_served, "the monitor to find the master again")


def test_a_start_after_a_crash_puts_the_monitor_where_it_was(machine):
    port = int(machine.start("--cpu_num", 0, monitor=True).partition(":")[2])
    visitor = Visitor.of(machine)
    for _ in range(2):
        assert visitor.is_served()
        (master,) = machine.daemons("master")
        master.kill()
        until_gone([master])
        machine.start("--cpu_num", 0, port=port, monitor=True)
    assert Visitor.printed_by(machine).url == visitor.url


def test_stop_ends_the_monitor_of_a_killed_master(machine):
    machine.start("--cpu_num", 0, monitor=True)
    (master,) = machine.daemons("master")
    master.kill()
    until_gone([master])
    assert "Stopped the monitor" in machine.xparl("stop").stdout
    assert not machine.processes()


def test_status_watch_follows_the_cluster_through_a_crash_of_the_master(machine, program):
    def read_until(text):
        assert any(text in line for line in watch.stdout), f"no line had {text!r}: {watch.stderr.read()}"

    port = int(machine.start("--cpu_num", 2, monitor=True).partition(":")[2])
    watch = machine.spawn("-m", "remote", "status", "--watch")
    read_until("2 free of 2")
    talker = program(machine, "[bold]name")
    read_until("Who holds what")
    machine.xparl("cancel", talker.job)
    read_until(f"[bold]name ({talker.job}) was cancelled")
    machine.daemons("master")[0].kill()
    read_until("is down")
    machine.start(port=port, monitor=True)
    read_until("2 free of 2")
    watch.send_signal(signal.SIGINT)
    assert (watch.communicate(timeout=60)[1], watch.returncode) == ("", 0)


def test_a_cluster_can_do_without_one(machine):
    assert "cannot go with" in refusal(machine, "start", "--host", "127.0.0.1", "--no_monitor", "--monitor_port", 1)
    machine.start("--cpu_num", 0, monitor=False)
    assert machine.status()["monitor_url"] is None and machine.processes() == machine.daemons("master")
    assert "--no_monitor" in refusal(machine, "monitor")
