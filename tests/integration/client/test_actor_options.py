"""What each option of `remote_class` does to the actor."""

import os
import random
import socket
import sys
import threading
from pathlib import Path

import numpy
import pytest

import remote
from remote.exceptions import ActorDiedError, ClusterError, ResourceError
from tests.support.probe import LazyProbe, Probe

pytestmark = pytest.mark.usefixtures("embedded")


def environment(actor):
    return actor.run(lambda: dict(os.environ))


@pytest.mark.parametrize(("n_cpu", "threads"), [(0, "1"), (0.5, "1"), (3, "3")])
def test_n_cpu_sets_the_thread_counts_and_no_gpu_is_seen(n_cpu, threads):
    env = environment(Probe.options(n_cpu=n_cpu)())
    assert {env[f"{library}_NUM_THREADS"] for library in ("OMP", "MKL", "OPENBLAS")} == {threads}
    assert (env["CUDA_VISIBLE_DEVICES"], env["XPARL"]) == ("", "True")


def test_overrides_are_for_one_actor():
    assert remote.remote_class(wait=False)(Probe)().echo(1).get() == Probe.options(wait=False)().echo(1).get() == 1
    assert Probe().echo(1) == 1


def test_env_is_set_before_any_import_but_cannot_grant_gpus(tmp_path):
    (tmp_path / "reads_env.py").write_text("import os\nMODE = os.environ['MODE']")
    with pytest.warns(UserWarning, match="CUDA_VISIBLE_DEVICES"):
        probe = Probe.options(env={"MODE": "fast", "PYTHONPATH": tmp_path, "CUDA_VISIBLE_DEVICES": "0"})()
    assert probe.run(lambda: __import__("reads_env").MODE) == "fast"
    assert environment(probe)["CUDA_VISIBLE_DEVICES"] == "" and "MODE" not in environment(Probe())


def test_the_working_folder_is_the_clients_unless_another_is_asked_for(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path.parent)
    assert Probe().run(Path.cwd) == tmp_path.parent
    monkeypatch.chdir(tmp_path)
    assert Probe().run(Path.cwd) == tmp_path
    one, other = (Probe.options(private_folder=True)() for _ in range(2))
    one.run(Path("mine.txt").touch)
    assert one.run(os.path.exists, "mine.txt") and not other.run(os.path.exists, "mine.txt")
    assert not os.path.exists("mine.txt")
    assert Probe.options(cwd=tmp_path.parent)().run(Path.cwd) == tmp_path.parent
    with pytest.raises(ValueError, match="give only one"):
        Probe.options(cwd=tmp_path, private_folder=True)
    with pytest.raises(ClusterError, match=r"No such file or directory.*absent"):
        Probe.options(cwd=tmp_path / "absent")()


def test_python_is_the_clients_unless_given(tmp_path):
    assert Probe().run(lambda: sys.prefix) == sys.prefix
    with pytest.raises(ClusterError, match=r"absent.*cannot run jobs"):
        Probe.options(python=tmp_path / "absent")()


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"n_cpu": 9}, "no worker has more than 8 CPUs"),
        ({"host": "elsewhere"}, "no worker is on that host"),
        ({"max_memory": "900TiB"}, "of memory"),
        ({"n_gpu": 1}, "no worker offers a GPU"),
    ],
)
def test_what_could_never_fit_fails_at_once(options, reason):
    with pytest.raises(ResourceError, match=reason):
        Probe.options(**options)()
    with pytest.raises(ResourceError, match=reason):
        LazyProbe.options(**options)().pid().get()


def test_start_timeout_ends_the_wait_for_room_and_infinity_does_not():
    whole = Probe.options(n_cpu=8, host=socket.gethostname())()
    with pytest.raises(ResourceError, match="0 CPUs of 8 free"):
        Probe.options(n_cpu=1, start_timeout="100ms")()
    waits_if_unfit = LazyProbe.options(n_cpu=1, start_timeout=float("inf"))().echo(1)
    assert not waits_if_unfit.done()
    remote.destroy(whole)
    assert waits_if_unfit.get() == 1


def test_an_actor_over_max_memory_is_ended_and_told_usage_and_limit():
    def hoard():
        kept = b"x" * (300 << 20)
        threading.Event().wait()
        return kept

    with pytest.raises(ActorDiedError, match=r"using \d+.* MiB of memory, over its max_memory of 150 MiB"):
        Probe.options(max_memory=150)().run(hoard)


def test_a_named_actor_outlives_its_handle_and_is_found_by_other_actors():
    LazyProbe.options(name="store")().note(1).get()
    assert Probe().run(lambda: remote.get_actor("store").seen) == [1]
    with pytest.raises(ValueError, match="store"):
        Probe.options(name="store")()
    store = remote.get_actor("store")
    assert isinstance(store, Probe) and store.echo(2).get() == 2
    store.destroy()
    with pytest.raises(ValueError, match="no live actor named 'store'"):
        remote.get_actor("store")
    assert Probe.options(name="store")().seen == []


def test_info_is_the_same_inside_and_outside():
    probe = LazyProbe()
    info = remote.info(probe)
    assert info == probe.run(remote.info).get() and info.id != remote.info(Probe()).id
    assert (info.host, info.ip, info.gpus, info.restarts) == (socket.gethostname(), "127.0.0.1", [], 0)
    with pytest.raises(RuntimeError, match="inside an actor"):
        remote.info()


def test_max_concurrency_runs_that_many_calls_at_once_and_no_more():
    @remote.remote_class(wait=False, max_concurrency=3)
    class Room:
        def __init__(self):
            self.barrier, self.inside = threading.Barrier(3, timeout=30), set()

        def enter(self, guest):
            self.inside.add(guest)
            self.barrier.wait()
            crowd = len(self.inside)
            self.barrier.wait()
            self.inside.remove(guest)
            return crowd

    room = Room()
    assert remote.gather(room.enter(guest) for guest in range(9)) == [3] * 9


def test_with_concurrency_an_actor_may_call_itself():
    probe = Probe.options(max_concurrency=2)()
    assert probe.run(lambda me: me.echo(5), probe) == 5


def test_unseeded_actors_draw_different_numbers():
    draws = [Probe().run(lambda: (random.random(), numpy.random.rand())) for _ in range(3)]
    assert len({number for pair in draws for number in pair}) == 6
