"""Test hosts: machines on a private network that share no files, made of Linux namespaces.

    with Network(folder) as network:
        head, node = network.host("head"), network.host("node")
        head.start("--cpu_num", 0)
        node.join(head, "--cpu_num", 2)
        network.cut(node)

Nothing here reaches the outside. Each namespace is held by a process that reads a pipe from us, so all of it, and every
process inside, ends when we do.
"""

import contextlib
import itertools
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import SkipTest

import psutil

from remote.home.locations import write_private
from remote.system.linux import libc
from tests.support.faults import signal_all
from tests.support.machine import CHECKOUT, Machine, monitor_flags
from tests.support.waiting import is_running

_PROGRAMS = ("hostname", "ip", "nft", "nsenter", "setpriv", "unshare")
_UNSHARE = ("unshare", "--net", "--pid", "--uts", "--ipc", "--fork", "--kill-child", "--mount-proc")


def _run(*command, input=None):
    done = subprocess.run(list(map(str, command)), input=input, text=True, capture_output=True)
    assert done.returncode == 0, f"{command} failed: {done.stderr}"
    return done.stdout


def require():
    """Raises `unittest.SkipTest`, which pytest honours, where test hosts cannot be made."""
    if missing := [program for program in _PROGRAMS if not shutil.which(program)]:
        raise SkipTest(f"test hosts need these programs: {', '.join(missing)}")
    if os.geteuid():
        raise SkipTest("test hosts need root")
    if (trial := subprocess.run([*_UNSHARE, "true"], text=True, capture_output=True)).returncode:
        raise SkipTest(f"test hosts need namespaces: {trial.stderr.strip()}")


class _Namespaces:
    """A set of namespaces, prepared by shell commands. Its first process only reaps orphans."""

    def __init__(self, *commands):
        lines = [shlex.join(map(str, command)) for command in [("ip", "link", "set", "lo", "up"), *commands]]
        script = "\n".join([*lines, "echo ready", "exec env --ignore-signal=CHLD cat"])
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self._holder = subprocess.Popen([*_UNSHARE, "sh", "-ec", script], start_new_session=True, **pipes)
        assert self._holder.stdout.readline() == b"ready\n", self._holder.communicate()[1]
        (self.init,) = psutil.Process(self._holder.pid).children()

    def configure(self, *command, input=None):
        return _run("nsenter", "--target", self.init.pid, "--net", *command, input=input)

    def close(self):
        if is_running(self.init):
            self.init.kill()
        self._holder.communicate()


class Host(Machine):
    """A `Machine` with its own name, address, processes, /tmp and /dev/shm, which cannot see other hosts' folders.

    Its `home` and `project` have the same paths inside and outside. Pids differ: see `process` and `inside`.
    """

    def __init__(self, root, name, ip, env):
        super().__init__(root / name, env)
        self.name, self.ip = name, ip
        # What has to stay visible may lie under what gets covered, so it is first set aside in /run.
        shared = sorted({CHECKOUT, Path(sys.prefix), Path(sys.base_prefix)})
        aside = {path: f"/run/aside/{number}" for number, path in enumerate([*shared, self.folder])}
        self._namespaces = _Namespaces(
            ("hostname", name),
            ("mount", "--bind", root / "names", "/etc/hosts"),
            *_cover("/run"),
            *(command for path, place in aside.items() for command in _bind(path, place)),
            *_cover("/tmp"),
            *_cover("/dev/shm"),
            *(command for path in shared for command in _bind(aside[path], path)),
            *_cover(root),
            *_bind(aside[self.folder], self.folder),
            *_cover("/run"),
        )
        self._init = self._namespaces.init
        # nsenter stays outside as the command's parent; with the signal, killing it kills the command too.
        enter = f"nsenter --target {self._init.pid} --net --pid --uts --ipc --mount setpriv --pdeathsig KILL"
        self.prefix = ["sh", "-c", f'exec {enter} env -C "$PWD" "$@"', "sh"]
        self.env.pop("TMPDIR", None)

    def run(self, *command):
        """Run any program here, and give its output."""
        return _run("env", "-C", self.project, *self.prefix, *command)

    def start_program(self, *command, **options):
        """Start any program here, such as a server. It is killed when the host is closed."""
        self._spawned.append(subprocess.Popen([*self.prefix, *map(str, command)], cwd=self.project, **options))
        return self._spawned[-1]

    def path(self, path):
        """Where we can see what this host has at that path, as in its /tmp."""
        return Path(f"/proc/{self._init.pid}/root{path}")

    def start(self, *flags, port=6006, monitor=False, **options):
        """`xparl start`, for the whole network. Gives the address."""
        self.xparl("start", "--port", port, *flags, *monitor_flags(monitor), **options)
        return self._started(self.ip, port)

    @contextlib.contextmanager
    def in_its_network(self):
        """For this thread, and for those that it starts meanwhile, such as ZeroMQ's."""
        with open("/proc/thread-self/ns/net") as outside, open(f"/proc/{self._init.pid}/ns/net") as inside:
            assert libc.setns(inside.fileno(), 0) == 0
            try:
                yield
            finally:
                assert libc.setns(outside.fileno(), 0) == 0

    def login(self, head):
        """From now on, commands and `remote.connect()` here mean the cluster that `head` started.

        It stores what `xparl login` would, which spares an interpreter.
        """
        write_private(self.home / "tokens" / head.address.replace(":", "_"), f"{head.token()}\n".encode())
        write_private(self.home / "login", f"{head.address}\n".encode())
        self.address, self._own_master = head.address, None

    def join(self, head, *flags):
        """Become a worker of the cluster that `head` started."""
        self.login(head)
        self.xparl("connect", "--address", head.address, *flags)

    def processes(self):
        """Everything that runs here."""
        return list(self._by_inner_pid().values())

    def process(self, pid):
        """The process that this host knows by that pid."""
        return self._by_inner_pid()[pid]

    def inside(self, spawned):
        """The Python process that `spawn` started. Send signals other than SIGKILL to this.

        If it is stopped, `spawned` stops too, and cannot exit until it is sent a SIGCONT of its own.
        """
        (process,) = psutil.Process(spawned.pid).children()
        return process

    def daemons(self, role):
        records, running = self._records(role), self._by_inner_pid()
        return [running[record.pid] for record in records if record.pid in running]

    def _stop(self):
        self.xparl("stop", check=False)  # the recorded pids mean something only in there

    def _by_inner_pid(self):
        ours, found = os.readlink(f"/proc/{self._init.pid}/ns/pid"), {}
        for pid in psutil.pids():
            try:
                if pid != self._init.pid and os.readlink(f"/proc/{pid}/ns/pid") == ours:
                    lines = Path(f"/proc/{pid}/status").read_bytes().splitlines()
                    inner = next(int(line.split()[-1]) for line in lines if line.startswith(b"NSpid:"))
                    found[inner] = psutil.Process(pid)
            except (OSError, psutil.Error):
                continue
        return {pid: process for pid, process in found.items() if is_running(process)}

    def close(self):
        try:
            signal_all(self.processes(), psutil.Process.resume)
            super().close()
        finally:
            self._namespaces.close()


def _cover(path):
    return ("mkdir", "-p", path), ("mount", "-t", "tmpfs", "tmpfs", path)


def _bind(source, target):
    return ("mkdir", "-p", target), ("mount", "--rbind", source, target)


class Network:
    """A bridge, and hosts on it. Closing it fails if a process outlives `xparl stop` on a host."""

    def __init__(self, folder):
        require()
        self.folder, self.hosts = Path(folder).resolve(), []
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / "names").write_text("127.0.0.1 localhost\n")
        self._switch = _Namespaces(("ip", "link", "add", "name", "switch", "up", "type", "bridge"))
        self._cuts = set()

    def host(self, name, env=()):
        host = Host(self.folder, name, f"10.77.0.{len(self.hosts) + 1}", env)
        self.hosts.append(host)
        with (self.folder / "names").open("a") as names:
            names.write(f"{host.ip} {name}\n")
        cable = f"link add name {self._port(host)} up master switch type veth peer name eth0 netns {host._init.pid}"
        self._switch.configure("ip", *cable.split())
        host._namespaces.configure("ip", "-batch", "-", input=f"address add {host.ip}/24 dev eth0\nlink set eth0 up\n")
        return host

    def cut(self, host, other=None):
        """Silently drop all that passes between two hosts, or between one and all the others."""
        self._filter(self._cuts | self._pairs(host, other))

    def heal(self, host=None, other=None):
        """Undo `cut` for the same arguments; with none, every cut."""
        self._filter(self._cuts - self._pairs(host, other) if host else set())

    def _port(self, host):
        return f"port{self.hosts.index(host)}"

    def _pairs(self, host, other):
        ends = self._port(host), self._port(other) if other else "port*"
        return set(itertools.permutations(ends))

    def _filter(self, cuts):
        drops = "".join(f'iifname "{source}" oifname "{target}" drop\n' for source, target in cuts)
        table = f"table bridge cuts {{\nchain forward {{\ntype filter hook forward priority 0\n{drops}}}\n}}\n"
        self._switch.configure("nft", "-f", "-", input=f"flush ruleset\n{table}")
        self._cuts = cuts

    def close(self):
        failures = []
        self.heal()
        for host in reversed(self.hosts):
            try:
                host.close()
            except AssertionError as failure:
                failures.append(failure)
        self._switch.close()
        assert not failures

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
