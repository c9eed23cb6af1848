"""`if_exists`: programs that race for one named actor, and an actor that takes another's place."""

import os
import time

import pytest

import remote
from remote.exceptions import ActorDiedError, RemoteError, ResourceError
from tests.support.waiting import until

RACER = """
    import os, pathlib, sys, time
    import remote

    @remote.remote_class(name="counter", if_exists="get", detached=sys.argv[1] == "detached")
    class Counter:
        def __init__(self):
            pathlib.Path(f"built-{os.getpid()}").touch()
            while len(list(pathlib.Path().glob("handle-*"))) < 3:
                time.sleep(0.01)
            self.count = 0

        def add(self):
            self.count += 1
            return self.count

    remote.connect()
    counter = Counter()
    pathlib.Path(f"handle-{os.getpid()}").touch()
    print(counter.add(), flush=True)
    sys.stdin.read()
"""


@pytest.mark.parametrize("lifetime", ["owned", "detached"])
def test_programs_that_race_share_one_actor_even_while_its_constructor_runs(machine, lifetime):
    machine.start("--cpu_num", 4)
    script = machine.write("racer.py", RACER)
    racers = [machine.spawn(script, lifetime) for _ in range(4)]
    assert sorted(racer.stdout.readline() for racer in racers) == ["1\n", "2\n", "3\n", "4\n"]
    for racer in racers:
        _, stderr = racer.communicate("", 60)
        assert racer.returncode == 0 and "was not made" not in stderr, stderr
    assert len(list(machine.project.glob("built-*"))) == len(machine.status()["jobs"]) == 1


@remote.remote_class(n_cpu=8)
class Service:
    def __init__(self, version):
        self.version = version + 0

    def pid(self):
        return os.getpid()

    def sleep(self):
        time.sleep(600)


@remote.remote_class
class Other:
    pass


def test_get_gives_the_same_actor_and_refuses_another_class(embedded):
    first, second = (Service.options(name="got", if_exists="get")(version) for version in (1, 2))
    assert (first == second, second.version, isinstance(second, Service)) == (True, 1, True)
    with pytest.raises(ValueError, match=r"'got' is taken by actor \w+, whose class is \S+Service and not \S+Other"):
        Other.options(name="got", if_exists="get")()
    assert embedded.actor_num == 1
    remote.destroy(second)
    until(lambda: not embedded._core.drivers(), "the client to forget the actors that were never made")


def test_the_name_is_free_for_get_after_a_constructor_has_failed(embedded):
    make = Service.options(name="failed", if_exists="get")
    with pytest.raises(RemoteError, match="concatenate"):
        make("one")
    assert make(2).version == 2
    remote.destroy(remote.get_actor("failed"))


def test_a_busy_actor_that_fills_the_cluster_is_replaced(embedded):
    make = Service.options(name="replaced", if_exists="replace", max_restarts=3)
    old = make(1)
    old_pid = old.pid()
    with pytest.raises(ResourceError, match="can never start"):
        Service.options(name="replaced", if_exists="replace", n_cpu=9)(2)
    assert old.version == 1
    sleeping = remote.call(old.sleep)
    new = make(3)
    assert not os.path.exists(f"/proc/{old_pid}")
    assert (remote.get_actor("replaced") == new, new.version) == (True, 3)
    with pytest.raises(ActorDiedError, match=f"was replaced by actor {remote.info(new).id}"):
        sleeping.get()
    remote.destroy(new)
