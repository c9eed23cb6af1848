"""The cluster of a chaos run, the faults that strike it, and the operator who starts again whatever has died."""

import contextlib
import itertools
import random
import shutil
import signal
import subprocess
import time
from pathlib import Path

import psutil

from tests.support.faults import signal_all

MASTER_FLAGS = ("--cpu_num", 0, "--worker_timeout", 2, "--client_timeout", 4)
WORKER_FLAGS = ("--cpu_num", 2)
_DURATIONS_S = (0.2, 0.5, 1.0, 2.0, 3.0, 5.0, 7.0)
"""On both sides of each timeout."""
_FAULTS = {
    ("kill", "actor"): 20,
    ("kill", "keeper"): 6,
    ("kill", "template"): 4,
    ("kill", "worker"): 6,
    ("kill", "client"): 5,
    ("kill", "master"): 5,
    ("freeze", "actor"): 6,
    ("freeze", "worker"): 5,
    ("freeze", "host"): 6,
    ("freeze", "client"): 5,
    ("freeze", "master"): 4,
    ("cut", "host"): 7,
    ("cut", "pair"): 10,
}


class Havoc:
    def __init__(self, network, seed):
        self.network, self._seed, self._rng = network, seed, random.Random(seed)
        self.head = network.host("head")
        self.nodes = [network.host(f"node{n}", {"LEDGER": str(network.folder / f"node{n}/ledger")}) for n in range(3)]
        self.laptops = [network.host(f"laptop{n}") for n in range(2)]
        self.clients = {}
        self._starters = {}
        self._serial = itertools.count()
        self._repairs = {}
        """By the host or the pair that is afflicted: when that ends, and how."""
        self.head.start(*MASTER_FLAGS, monitor=True)
        for host in (*self.nodes, *self.laptops):
            host.login(self.head)
        for laptop in self.laptops:
            shutil.copy(Path(__file__).with_name("workload.py"), laptop.project)

    def strike(self):
        """Gives the kind of fault, or None if the chosen one has no victim just now."""
        rng = self._rng
        ((action, role),) = rng.choices(list(_FAULTS), list(_FAULTS.values()))
        hosts = {"master": [self.head], "client": self.laptops}.get(role, self.nodes)
        hosts = rng.sample(self.network.hosts if role in ("host", "pair") else hosts, 2 if role == "pair" else 1)
        place, ends_at, pick = frozenset(hosts), time.monotonic() + rng.choice(_DURATIONS_S), rng.random()
        if place in self._repairs:
            return None
        if action == "cut":
            self.network.cut(*hosts)
            self._repairs[place] = ends_at, lambda: self.network.heal(*hosts)
            return action, role
        if not (victims := self._processes(hosts[0], role)):
            return None
        if role != "host":
            victims = [victims[int(pick * len(victims))]]
        signal_all(victims, psutil.Process.kill if action == "kill" else psutil.Process.suspend)
        if action == "freeze":
            self._repairs[place] = ends_at, lambda: signal_all(victims, psutil.Process.resume)
        elif role == "client":
            self.clients.pop(hosts[0])
        elif role in ("master", "worker"):
            self._repairs[place] = ends_at, lambda: None  # until then the operator is asleep
        return action, role

    def _processes(self, host, role):
        if role in ("master", "worker"):
            return host.daemons(role)
        if role in ("host", "client"):
            return host.processes() if role == "host" or host in self.clients else []
        found = []
        for process in host.processes():
            with contextlib.suppress(psutil.Error, IndexError):
                if is_forked(process) and process.num_threads() > 1:  # keepers and templates have but one
                    ancestor = [process, *process.parents()][("actor", "keeper", "template").index(role)]
                    found += [ancestor] if is_forked(ancestor) else []
        return found

    def tend(self, all_at_once=False):
        """End the afflictions whose time is up, and start what is not running."""
        for place, (ends_at, repair) in list(self._repairs.items()):
            if all_at_once or ends_at <= time.monotonic():
                del self._repairs[place]
                repair()
        for host, spawned in (*self._starters.items(), *self.clients.items()):
            if frozenset([host]) not in self._repairs:
                spawned.send_signal(signal.SIGCONT)  # see `Host.inside`
        self._revive(self.head, "master", "start", *MASTER_FLAGS)
        for node in self.nodes:
            self._revive(node, "worker", "connect", *WORKER_FLAGS)
        for laptop in self.laptops:
            if laptop not in self.clients:
                name = f"{self._seed}-{next(self._serial)}"
                with (laptop.project / f"{name}.output").open("w") as output:
                    self.clients[laptop] = laptop.spawn("workload.py", name, stdout=output, stderr=output)

    def _revive(self, host, role, *command):
        starting = host in self._starters and self._starters[host].poll() is None
        if not (starting or frozenset([host]) in self._repairs or host.daemons(role)):
            self._starters[host] = host.spawn("-m", "remote", *command, stdout=subprocess.DEVNULL)

    def is_whole(self):
        """Ends every affliction. A daemon that is not running has a starter by the time that we look."""
        self.tend(all_at_once=True)
        return all(starter.poll() is not None for starter in self._starters.values())


def is_forked(process):
    """Whether it is a template, a keeper or an actor."""
    return "remote.job.template" in process.cmdline()
