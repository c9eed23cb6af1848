"""How soon a fault is known and cleared up, with default settings, beside Ray. Run as `python -m`, with a library."""

import contextlib
import os
import signal
import statistics
import subprocess
import sys
import threading
import time

import psutil

from benchmarks.harness import Row, bound, check, compare, emit, measure, xparl
from benchmarks.libraries import two_ray_nodes

TARGETS_S = {
    "An actor is killed: its caller knows": 0.1,
    "An actor is killed: its resources are free": 0.3,
    "A client is killed: its actors are gone and their resources free": 2,
    "A worker is killed: callers know": 1,
    "A worker's machine freezes: callers know": 10,
}
ACTOR_KNOWN, ACTOR_FREE, CLIENT, WORKER, FROZEN = TARGETS_S
MASTER = "The master is killed: from `start` to a new actor, the old one still answering"


def faults(libraries):
    ours = measure("benchmarks.faults", "xparl")
    ray = measure("benchmarks.faults", "Ray") if "Ray" in libraries else {}
    rows = [
        bound(work, "s", ours[work], at_most=most, **({"Ray": ray[work]} if ray else {}))
        for work, most in TARGETS_S.items()
    ]
    if ray:
        rows[2] = compare(CLIENT, "s", {"xparl": ours[CLIENT], "Ray": ray[CLIENT]}, at_least=1, less_is_better=True)
    return [*rows, Row(MASTER, "s", {"xparl": ours[MASTER]})]


class Sleeper:
    def pid(self):
        return os.getpid()

    def sleep(self):
        time.sleep(1000)


class Xparl:
    def __init__(self, address=None):
        import remote
        from remote import exceptions
        from remote.home import daemon_records

        self.address, self.remote, self.home = address or "127.0.0.1:6006", remote, daemon_records
        self.errors = exceptions.ActorDiedError, exceptions.ClusterError
        if not address:
            self.start_master()
            self.add_worker()
        remote.connect(self.address)

    def start_master(self):
        xparl("start", "--host", "127.0.0.1", "--cpu_num", 0)

    def add_worker(self):
        xparl("connect", "--cpu_num", 2)

    def daemon(self, role="worker"):
        return psutil.Process(max(daemon.pid for daemon in self.home.running_daemons() if daemon.role == role))

    def create(self):
        actor = self.remote.remote_class(Sleeper)()
        return actor, actor.pid()

    def wait_on(self, actor):
        actor.sleep()

    def free_cpus(self):
        from remote.protocol.messages import GetStatus

        return self.remote.client.get_global_client()._core.ask(GetStatus(0, 0)).cluster.cpu.free


class Ray:
    def __init__(self, address=None):
        import ray

        self.ray, self.errors = ray, ray.exceptions.RayActorError
        if address:
            ray.init(address=address)
        else:
            self.cluster, self.node = two_ray_nodes()
            self.address = self.cluster.address

    def add_worker(self):
        self.node = self.cluster.add_node(num_cpus=2, wait=False)

    def daemon(self):
        return psutil.Process(self.node.all_processes["raylet"][0].process.pid)

    def create(self):
        actor = self.ray.remote(num_cpus=1)(Sleeper).remote()
        return actor, self.ray.get(actor.pid.remote())

    def wait_on(self, actor):
        self.ray.get(actor.sleep.remote())

    def free_cpus(self):
        return self.ray.available_resources().get("CPU", 0)


def until(condition):
    while not condition():
        time.sleep(0.005)
    return time.monotonic()


def strike_during_a_call(system, actor, victims, number):
    """Gives when the signal was sent, and when the waiting caller knew."""
    struck = []

    def strike():
        struck.append(time.monotonic())
        for victim in victims:
            victim.send_signal(number)

    threading.Timer(0.5, strike).start()
    try:
        system.wait_on(actor)
    except system.errors:
        check(struck)
        return struck[0], time.monotonic()
    check(False)


def main(name):
    system = {"xparl": Xparl, "Ray": Ray}[name]()
    samples = {work: [] for work in TARGETS_S}
    for _ in range(3):
        actor, pid = system.create()
        until(lambda: system.free_cpus() == 1)
        struck, known = strike_during_a_call(system, actor, [psutil.Process(pid)], signal.SIGKILL)
        samples[ACTOR_KNOWN].append(known - struck)
        samples[ACTOR_FREE].append(until(lambda: system.free_cpus() == 2) - struck)

        command = [sys.executable, "-m", "benchmarks.faults", name, system.address]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as client:
            victim = psutil.Process(int(next(line for line in client.stdout if line.strip().isdigit())))
            until(lambda: system.free_cpus() == 1)
            struck = time.monotonic()
            client.kill()
        samples[CLIENT].append(
            until(lambda victim=victim: system.free_cpus() == 2 and not victim.is_running()) - struck
        )

    for work, number in ((WORKER, signal.SIGKILL), (FROZEN, signal.SIGSTOP)):
        actor, _ = system.create()
        worker = system.daemon()
        machine = [worker, *worker.children(recursive=True)]
        struck, known = strike_during_a_call(system, actor, machine if work == FROZEN else [worker], number)
        samples[work].append(known - struck)
        for process in machine:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        system.add_worker()
    for work, values in samples.items():
        emit(work, statistics.median(values))

    if name == "xparl":
        actor, pid = system.create()
        system.daemon("master").kill()
        check(actor.pid() == pid)
        began = time.monotonic()
        system.start_master()
        system.create()
        emit(MASTER, time.monotonic() - began)
        check(actor.pid() == pid)
    os._exit(0)  # the harness ends what is left


def doomed_client(name, address):
    system = {"xparl": Xparl, "Ray": Ray}[name](address)
    actor, pid = system.create()
    print(pid, flush=True)
    system.wait_on(actor)


if __name__ == "__main__":
    (doomed_client if len(sys.argv) > 2 else main)(*sys.argv[1:])
