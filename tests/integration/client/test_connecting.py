"""Finding a cluster, and leaving it."""

import json
import signal
from pathlib import Path

import pytest

import remote
from remote.exceptions import ClusterError, ResourceError
from tests.support.ports import free_port
from tests.support.probe import LazyProbe, Probe, hold, reached
from tests.support.waiting import until


@pytest.fixture(autouse=True)
def _disconnected():
    yield
    remote.disconnect(timeout=0)


def test_importing_loads_nothing_heavy(machine):
    source = "import json, sys, remote; remote.connect, remote.remote_class; print(json.dumps([*sys.modules]))"
    loaded = json.loads(machine.python("-c", source).stdout)
    heavy = {"numpy", "pyarrow", "torch", "click", "rich", "starlette", "uvicorn", "prometheus_client", "pynvml"}
    assert "remote.client" in loaded and not heavy & set(loaded)
    assert not {f"remote.{part}" for part in ("cli", "monitor", "master", "worker")} & set(loaded)


def test_daemons_and_plain_commands_do_not_load_the_client(machine):
    commands = "cli.commands.start_connect_stop", "cli.commands.logs_cancel_explain_stack"
    modules = "launch.daemon", "master.server", "worker.server", "monitor.server", *commands
    source = f"import sys, {', '.join(f'remote.{name}' for name in modules)}; print('remote.client' in sys.modules)"
    assert machine.python("-c", source).stdout == "False\n"


def test_every_public_name_loads_when_threads_ask_for_them_at_once(machine):
    machine.script("""
        import sys, threading, remote
        from concurrent.futures import ThreadPoolExecutor

        def ask(name):
            together.wait()
            return getattr(remote, name).__name__.removeprefix("remote.")

        sys.setswitchinterval(1e-5)
        names = [name for name in remote.__all__ if name != "__version__"]
        together = threading.Barrier(len(names))
        with ThreadPoolExecutor(len(names)) as pool:
            found = pool.map(ask, names)
        assert list(found) == names
    """)


def test_an_actor_needs_a_connection():
    with pytest.raises(ClusterError, match=r"not connected.*remote\.connect\(\)"):
        Probe()


@pytest.mark.parametrize(
    ("arguments", "kind", "text"),
    [
        ({"master_address": "127.0.0.1:1", "cpu_num": 2}, ValueError, "cannot go with an address"),
        ({"master_address": "127.0.0.1:1", "resources": {"licence": 1}}, ValueError, "cannot go with an address"),
        ({"resources": ["licence"]}, TypeError, "must map names to amounts"),
        ({"cpu_num": -1}, ValueError, "cpu_num"),
        ({"gpu_num": 0.5}, ValueError, "whole number"),
        ({"master_address": "127.0.0.1:port"}, ValueError, "127.0.0.1:port"),
        ({"master_address": 6006}, TypeError, "HOST:PORT"),
        ({"master_address": ["data.csv"]}, TypeError, "HOST:PORT"),
        ({"distributed_files": ["*.absent"]}, ValueError, r"nothing matches '\*\.absent'"),
        ({"token": "xparl-secret"}, ValueError, "address"),
    ],
)
def test_bad_arguments_are_refused_and_connect_to_nothing(arguments, kind, text):
    with pytest.raises(kind, match=text):
        remote.connect(**arguments)
    with pytest.raises(ClusterError):
        remote.client.get_global_client()


def test_the_client_is_a_context_manager_and_a_program_can_connect_afresh():
    with remote.connect(cpu_num=1, gpu_num=0) as client:
        assert remote.connect() is remote.connect(cpu_num=1, gpu_num=0) is remote.client.get_global_client() is client
        old = LazyProbe()
        future = old.echo(1)
        assert client.client_id and client.actor_num == 1 and client.monitor_url is None
        with pytest.raises(ResourceError):
            Probe.options(n_cpu=2)()
    assert future.get() == 1 and client.actor_num == 0
    with pytest.raises(ClusterError, match="not connected"):
        old.echo(1).get()
    remote.client.disconnect()
    remote.connect(cpu_num=2, gpu_num=0)
    assert Probe.options(n_cpu=2)().echo(2) == 2
    with pytest.raises((ClusterError, remote.exceptions.ActorDiedError), match="Probe"):
        old.echo(1).get()
    remote.destroy(old)


def test_connecting_again_keeps_the_shipped_files_and_can_switch_the_output(tmp_path, capsys):
    (tmp_path / "table.csv").write_text("a,b")
    remote.connect(distributed_files=[tmp_path / "table.csv"], cpu_num=1, gpu_num=0, show_logs=False)
    for word, shown in (("first", True), ("second", False)):
        remote.connect(show_logs=shown)
        probe = Probe.options(private_folder=True)()
        assert probe.run(Path("table.csv").read_text) == "a,b"
        probe.run(print, word)
        if shown:
            until(lambda: "first" in capsys.readouterr().out)
    remote.disconnect()
    assert "second" not in capsys.readouterr().out


def test_disconnect_kills_what_is_still_busy_and_says_so(tmp_path, capsys):
    remote.connect(cpu_num=1, gpu_num=0)
    idle, future = Probe(tmp_path / "epitaph"), LazyProbe().run(hold, tmp_path / "gate")
    until(lambda: reached(tmp_path / "gate"))
    with pytest.raises(ValueError, match="timeout"):
        remote.disconnect("soon")
    assert idle.echo(1) == 1
    remote.disconnect("100ms")
    assert "killing 1 actor that is still busy after a grace period of 0.1 s: Probe" in capsys.readouterr().err
    assert (tmp_path / "epitaph").exists()
    with pytest.raises(remote.exceptions.ActorDiedError, match="still busy"):
        future.get()


def test_an_address_and_token_from_arguments_or_the_environment(machines):
    head, guest = machines("head"), machines("guest")
    address, token = head.start("--cpu_num", 1), head.token()
    source = """
        import sys, remote
        client = remote.connect(*sys.argv[1:2], token=sys.argv[2] if sys.argv[2:] else None)
        assert remote.connect(*sys.argv[1:2]) is client
        print(remote.remote_class(dict)(a=1)["a"])
    """
    for result in (
        guest.script(source, address, token),
        guest.script(source, env={"XPARL_ADDRESS": address, "XPARL_TOKEN": token}),
    ):
        assert result.stdout == "1\n" and address in result.stderr and result.stderr.count("\n") == 1
    assert "token" in guest.script(source, address, check=False).stderr.splitlines()[-1]
    absent = guest.script(source, f"127.0.0.1:{free_port()}", token, check=False).stderr.splitlines()[-1]
    assert "ClusterError" in absent and "unreachable" in absent


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM])
def test_the_embedded_cluster_goes_however_the_program_ends(machine, ending):
    source = """
        import sys, remote
        from tests.support.probe import Probe
        remote.connect()
        probe = Probe()
        print("ready", flush=True)
        sys.stdin.read()
    """
    program = machine.spawn(machine.write("main.py", source), env={"TMPDIR": str(machine.project)})
    assert program.stdout.readline() == "ready\n"
    program.send_signal(ending)
    until(lambda: not machine.processes(), "the cluster to end")
    assert not list(machine.project.glob("xparl*"))


def test_any_error_in_an_upload_fails_the_actor(monkeypatch):
    def upload(*_):
        raise OSError("Too many open files")

    remote.connect(cpu_num=1, gpu_num=0)
    monkeypatch.setattr("remote.transport.session.Session.upload", upload)
    with pytest.raises(ClusterError, match="Too many open files"):
        Probe()
