"""The master stops waiting for a disconnected client only when the client's process is certain to have exited."""

import contextlib
import os
import subprocess

import pytest

from remote.master.client_exits import watch_for_exit
from remote.protocol import messages as m
from remote.system import host
from remote.transport.event_loop import EventLoop
from tests.support.decisions import Rig


def is_reported(pid, namespace, duration_s, meanwhile=lambda: None):
    exits = []
    with contextlib.closing(EventLoop()) as loop:
        descriptors = len(os.listdir("/dev/fd"))
        greeting = m.Attach("c", 1, pid=pid, pid_namespace=namespace)
        watch_for_exit(loop, greeting, duration_s, lambda: (exits.append(pid), loop.stop()))
        loop.later(duration_s, loop.stop)
        meanwhile()
        loop.run()
        assert len(os.listdir("/dev/fd")) <= descriptors
    return exits == [pid]


def test_an_exit_is_reported_before_and_after_the_process_is_reaped():
    with subprocess.Popen(["sleep", "60"]) as client:
        assert is_reported(client.pid, host.pid_namespace(), 30, client.kill)
    assert is_reported(client.pid, host.pid_namespace(), 30)


def test_a_live_process_is_not_reported():
    assert not is_reported(os.getpid(), host.pid_namespace(), 0.01)


@pytest.mark.parametrize("namespace", ["", "another/1"])
def test_a_pid_from_elsewhere_proves_nothing(namespace):
    with subprocess.Popen(["true"]) as client:
        pass
    assert not is_reported(client.pid, namespace, 0.01)


@pytest.mark.parametrize("pid", [0, -1, 2**40])
def test_an_impossible_pid_proves_nothing(pid):
    assert not is_reported(pid, host.pid_namespace(), 0.01)


def test_a_client_that_has_exited_loses_its_actors_at_once_unless_it_has_come_back():
    rig = Rig()
    worker, first = rig.worker(), rig.owner.again().attach()
    first.submit("a")
    stale = rig.cluster.greeting_of(first.peer)
    first.close()
    second = first.again().attach(epoch=2)
    current = rig.cluster.greeting_of(second.peer)
    second.close()
    for greeting, killed in ((stale, []), (current, ["a"]), (current, ["a"])):
        rig.cluster.note_client_exit(greeting)
        rig.settle()
        assert [kill.job for kill in worker.got(m.Kill)] == killed
