"""One user on one machine, with a home of their own: runs `xparl` and scripts, and ends all that it started."""

import contextlib
import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import msgspec
import psutil

from remote.credentials.tokens import Token
from remote.exceptions import ClusterError
from remote.home.daemon_records import Daemon
from remote.launch.daemons import start_stop
from remote.protocol import messages as m
from remote.system.host import Address
from remote.transport.session import Session
from tests.support.ports import free_port
from tests.support.waiting import is_running, until, until_gone

CHECKOUT = Path(__file__).parents[2]
SMALL_LOG_BYTES = 16 << 20
SMALL_LOGS = {"PYTHONPATH": f"{CHECKOUT}{os.pathsep}{CHECKOUT}/tests/support/small_logs"}
"""The variables for `xparl start` that lower the limit of a job's log to that."""


def monitor_flags(wanted):
    """A monitor is a fifth of the cost of a cluster, so only the tests that look at it have one."""
    return () if wanted else ("--no_monitor",)


class Machine:
    """`prefix` goes before every command, as to enter a test host."""

    def __init__(self, folder, env=(), prefix=()):
        self.folder, self.prefix = Path(folder), list(prefix)
        self.home, self.project = self.folder / "home", self.folder / "project"
        self.project.mkdir(parents=True)
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("XPARL", "CUDA_"))}
        inherited.pop("PYTHONUNBUFFERED", None)
        inherited["XPARL_ENGINE"] = "none"  # the real machine's Podman and Docker are not the tests' to touch
        self.env = {**inherited, "XPARL_HOME": str(self.home), "PYTHONPATH": str(CHECKOUT), **dict(env)}
        self.address = self._own_master = None
        self._spawned = []

    def spawn(self, *args, env=(), cwd=None, **options):
        """Start Python with these arguments. Its output is piped, as text."""
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
        command = [*self.prefix, sys.executable, *map(str, args)]
        process = subprocess.Popen(command, env=self.env | dict(env), cwd=cwd or self.project, text=True, **options)
        self._spawned.append(process)
        return process

    def python(self, *args, check=True, input="", timeout=120, **options):
        process = self.spawn(*args, **options)
        stdout, stderr = process.communicate(input, timeout)
        assert not check or process.returncode == 0, f"{args} exited with {process.returncode}:\n{stdout}\n{stderr}"
        return subprocess.CompletedProcess(args, process.returncode, stdout, stderr)

    def xparl(self, *args, **options):
        return self.python("-m", "remote", *args, **options)

    def write(self, name, text):
        path = self.project / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def script(self, source, *args, **options):
        """Run the source as the project's main.py."""
        return self.python(self.write("main.py", source), *args, **options)

    def start(self, *flags, port=None, monitor=False, **options):
        """`xparl start`, on loopback. Gives the address."""
        port = port or free_port()
        self.xparl("start", "--host", "127.0.0.1", "--port", port, *flags, *monitor_flags(monitor), **options)
        return self._started("127.0.0.1", port)

    def _started(self, ip, port):
        self.address, self._own_master = f"{ip}:{port}", Address("127.0.0.1", port)
        return self.address

    def in_its_network(self):
        """A context in which this thread's connections come from this machine."""
        return contextlib.nullcontext()

    def token(self):
        """What `xparl token` prints. After `start` it is read from the home, which spares an interpreter."""
        if not self._own_master:
            return self.xparl("token").stdout.strip()
        (path,) = self.home.glob(f"tokens/*_{self._own_master.port}")
        return path.read_text().strip()

    def ask(self, question, kind, token=None):
        """Put a question to the master that `start` started."""
        token = Token.parse(token or self.token(), "the token")
        try:
            with self.in_its_network(), Session.with_master(self._own_master, token) as master:
                return master.ask(question, kind)
        except ClusterError as error:
            raise AssertionError(f"no answer to {type(question).__name__}: {error}") from error

    def add_user(self, name):
        """Gives the new token, as `xparl token add` would."""
        secret = self.ask(m.AddToken(name, "user"), m.NewToken).secret
        return Token("user", Token.parse(self.token(), "the token").master_key, secret).reveal()

    def status(self):
        """As `printed_status`. After `start` the master is asked directly, which is cheap enough to poll."""
        if not self._own_master:
            return self.printed_status()
        return json.loads(msgspec.json.encode(self.ask(m.FULL_STATUS, m.Status).cluster))

    def printed_status(self):
        return json.loads(self.xparl("status", "--json").stdout)

    def until_all_free(self):
        def all_free():
            status = self.status()
            idle = not any(job["state"] in ("queued", "running") for job in status["jobs"])
            return idle and all(status[kind]["free"] == status[kind]["total"] for kind in ("cpu", "gpu"))

        until(all_free, "all resources to return")

    def daemons(self, role):
        """The recorded, running processes of one role: master, worker or monitor."""
        pids = {record.pid for record in self._records(role)}
        return [process for process in self.processes() if process.pid in pids]

    def processes(self):
        """Every process that was started from here, at any remove: they alone carry this home in their environment."""
        found = []
        for process in psutil.process_iter():
            try:
                if process.pid != os.getpid() and process.environ().get("XPARL_HOME") == str(self.home):
                    found.append(process)
            except psutil.Error:
                continue
        return list(filter(is_running, found))

    def _records(self, role="*"):
        found = []
        for path in self.home.glob(f"hosts/*/daemons/{role}-*.json"):
            with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):  # it has just ended, or a test broke it
                found.append(msgspec.json.decode(path.read_bytes(), type=Daemon))
        return found

    def _stop(self):
        """What `xparl stop` does, without an interpreter for it."""
        start_stop.stop(self._records())

    def close(self):
        for process in self._spawned:
            process.kill()
        if any(self.home.glob("hosts/*/daemons/*.json")):
            self._stop()
        left = self.processes()
        try:
            until_gone(left, timeout=10)
        finally:
            for process in filter(is_running, left):
                process.kill()
            for process in self._spawned:
                with process:  # closes its pipes
                    pass
