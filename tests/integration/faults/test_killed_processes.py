"""Whichever process is killed, callers are told, resources return, and nothing is left running."""

import os
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.support.console import Console
from tests.support.faults import frozen, job_of, kill, running, until_workers
from tests.support.gpus import FakeGpu, Gpus
from tests.support.waiting import is_running, until, until_gone


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("killed")
    with running(folder, "--cpu_num", 2, "--gpu_num", 1, env=Gpus(folder / "gpus", [FakeGpu()]).env) as machine:
        yield machine


@pytest.fixture
def client(cluster):
    console = Console(cluster)
    yield console
    console.process.kill()
    cluster.until_all_free()


def family(client, actor="a"):
    """The actor's process, then those of three hardy descendants."""
    return list(map(psutil.Process, client(f"[{actor}.pid().get(), *{actor}.descendants().get()]")))


def occupy(client, marker):
    """Leave one call running in `a`, and two waiting behind it, as `calls`."""
    client(f"""calls = [a.run("(note('{marker}', 1), time.sleep(1000))"), a.add(1), a.add(2)]""")
    until(marker.exists)


@pytest.mark.parametrize(("victim", "told"), [("actor", "SIGKILL"), ("keeper", "keeper")])
def test_descendants_are_gone_before_the_gpu_is_granted_again(client, tmp_path, victim, told):
    client("a = start(n_gpu=1)")
    processes = family(client)
    occupy(client, tmp_path / "busy")
    pids = [process.pid for process in processes]
    client(f"""b = start("self.seen = [os.path.exists(f'/proc/{{pid}}') for pid in {pids}]", n_gpu=1)""")
    kill(processes[0] if victim == "actor" else processes[0].parent())
    for error in client("outcomes(calls)"):
        assert error.startswith("ActorDiedError") and told in error
    assert client("b.seen") == [False] * 4
    assert client.error("a.add(1).get()").startswith("ActorDiedError")


@pytest.mark.parametrize(("how", "told"), [("segfault", "SIGSEGV"), ("exit", "exited with code 7")])
@pytest.mark.parametrize("where", ["constructor", "method"])
def test_a_crash_fails_every_pending_call_with_its_signal_or_code(client, tmp_path, where, how, told):
    crash = f"(await_file('{tmp_path}/go'), print('last words', file=sys.stderr), die('{how}'))"
    client(f"a = start({crash!r})" if where == "constructor" else "a = start()")
    client(f"calls = [a.run({crash!r}), a.add(1), a.add(2)]")
    (tmp_path / "go").touch()
    for error in client("outcomes(calls)"):
        assert error.startswith("ActorDiedError") and told in error and "last words" in error
        assert how != "segfault" or " in die\n" in error
    client.machine.until_all_free()


def test_actors_outlive_their_template_and_new_ones_start(client):
    client("a = start(); a.add(1).get()")
    processes = family(client)
    keeper = processes[0].parent()
    kill(keeper.parent())
    assert client("b = start(); [a.add(1).get(), b.add(5).get()]") == [2, 5]
    client("remote.destroy(a)")
    until_gone([*processes, keeper])


def test_a_template_that_dies_under_a_request_fails_it_clearly(client):
    template = psutil.Process(client("a = start(); a.pid().get()")).parent().parent()
    with frozen(template):
        client("b = start(); call = b.add(1)")
        folders = client.machine.home.glob
        until(lambda: len(list(folders("hosts/*/*/jobs/*/claim.*"))) == 2, "the worker to ask for the fork")
        kill(template)
    assert "its template process ended" in client.error("call.get()")
    assert client("start().add(3).get()") == 3


@pytest.mark.parametrize("with_child", [False, True])
def test_a_killed_clients_actors_end(cluster, tmp_path, with_child):
    # The child is forked as early as can be, and again once every connection is open.
    fork = "children.append(os.fork() or time.sleep(1000))" if with_child else "pass"
    client = Console(cluster, connect=f"children = []; remote.connect(); {fork}")
    client("a = start(); named = start(name='mine'); queued = start()")
    processes = family(client) + family(client, "named")
    occupy(client, tmp_path / "busy")
    children = list(map(psutil.Process, client(f"{fork}; children")))
    client.process.kill()
    try:
        until_gone(processes)
        cluster.until_all_free()
        assert all(map(is_running, children))
    finally:
        kill(*children)


def test_resources_return_if_the_client_dies_between_the_grant_and_its_first_call(client):
    cluster = client.machine
    with frozen(*cluster.daemons("worker")):
        client("a = start()")
        until(lambda: cluster.status()["cpu"]["free"] == 1, "the grant")
        psutil.Process(client.process.pid).suspend()
    pid = until(lambda: next(job["pid"] for job in cluster.status()["jobs"] if job["state"] == "running"))
    process = psutil.Process(pid)
    client.process.kill()
    until_gone([process])
    cluster.until_all_free()


def test_an_actor_that_is_killed_takes_the_actors_that_it_made(client):
    client("a = start('self.inner = Subject()')")
    outer, inner = map(psutil.Process, client("[a.pid().get(), a.run('self.inner.pid()').get()]"))
    kill(outer)
    until_gone([inner])
    client.machine.until_all_free()


def test_an_actor_past_its_max_memory_is_told_usage_and_limit(client):
    client("a = start(max_memory='150MiB'); b = start(max_memory='150MiB')")
    hog = "import time; held = b'x' * (200 << 20); time.sleep(1000)"
    error = client.error(f"""a.run({f"subprocess.call([sys.executable, '-c', {hog!r}])"!r}).get()""")
    assert error.startswith("ActorDiedError") and "MiB of memory, over its max_memory of 150 MiB" in error
    assert client("b.add(1).get()") == 1


def test_memory_that_is_not_the_actors_own_does_not_count_against_it(client, tmp_path):
    client("a = start(max_memory='150MiB'); witness = start(max_memory='150MiB')")
    cache = f"[note('{tmp_path}/big', 'x' * (1 << 20)) for _ in range(200)].clear()"
    client(f"outsider = b'x' * (200 << 20); a.run({cache!r}).get()")
    # Its end shows that the worker has measured both actors since.
    assert "max_memory" in client.error("""witness.run("(b'x' * (200 << 20), time.sleep(1000))").get()""")
    assert client("a.add(1).get()") == 1
    (tmp_path / "big").unlink()


def test_a_killed_worker_takes_its_jobs_and_their_descendants(machines, tmp_path):
    machine = machines("machine", env=Gpus(tmp_path / "gpus", [FakeGpu()]).env)
    machine.start("--cpu_num", 1, "--gpu_num", 1)
    client = Console(machine)
    job = client("a = start(n_gpu=1); remote.info(a).id")
    (worker,) = machine.daemons("worker")
    processes = family(client) + worker.children(recursive=True)
    sockets = Path(next(each.laddr for each in processes[0].net_connections("unix") if "xparl-ipc" in each.laddr))
    occupy(client, tmp_path / "busy")
    kill(worker)
    for error in client("outcomes(calls)"):
        assert error.startswith("ActorDiedError") and f"its worker on {os.uname().nodename} went away" in error
    until_gone(processes)
    assert not sockets.parent.exists()
    assert job_of(machine, job)["state"] == "failed"
    machine.xparl("connect", "--address", machine.address, "--gpu_num", 1)
    assert client("start(n_gpu=1).add(1).get()") == 1


@pytest.fixture
def temporary():
    """Pytest's own folders may be too deep to hold sockets."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield Path(folder)


def test_a_new_worker_removes_only_the_sockets_that_a_crash_left(temporary, machines):
    machine = machines("machine", env={"TMPDIR": str(temporary)})
    join = "connect", "--address", machine.start("--cpu_num", 1)
    (first,), (stale,) = machine.daemons("worker"), temporary.glob("xparl-ipc-*")
    machine.xparl(*join)
    (live,) = set(temporary.glob("xparl-ipc-*")) - {stale}
    everything = first, *first.children(recursive=True)
    with frozen(*everything):
        kill(*everything)
    assert stale.exists()
    machine.xparl(*join)
    assert live.exists() and not stale.exists()


def test_status_goes_on_while_workers_come_and_go(machine):
    address = machine.start("--cpu_num", 0)
    asker = Console(machine)
    asker.begin("""
        from remote.protocol.messages import GetStatus
        counts = set()
        while not os.path.exists("enough"):
            counts.add(len(remote.client.get_global_client()._core.ask(GetStatus()).cluster.workers))
            time.sleep(0.001)
        sorted(counts)
    """)
    for end in (psutil.Process.kill, psutil.Process.terminate, psutil.Process.kill):
        machine.xparl("connect", "--address", address)
        end(*machine.daemons("worker"))
        until_workers(machine, 0)
    machine.write("enough", "")
    assert asker.finish() == [0, 1]
