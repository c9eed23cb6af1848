"""A real Slurm of one node: on a test host, or else inside private namespaces whose host name is localhost."""

import os
import shutil
import stat
import subprocess
from pathlib import Path
from unittest import SkipTest

from tests.support.waiting import until

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "squeue", "sinfo", "scancel")
_SETTINGS = """
ClusterName=test
SlurmctldHost={node}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU{memory}
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0
MaxArraySize=10001
GresTypes=gpu
NodeName={node} NodeAddr=127.0.0.1 CPUs={cpus} {hardware}
PartitionName=all Nodes={node} Default=YES State=UP
"""


def missing():
    return [program for program in PROGRAMS if not shutil.which(program)]


def require():
    if missing():
        raise SkipTest(f"this test needs these programs: {', '.join(missing())}")


class Slurm:
    """With `mib`, memory is allocated too. `gpus` are devices in name only. A `host` gets SLURM_CONF in its `env`."""

    def __init__(self, folder, cpus, host=None, mib=0, gpus=0):
        self.folder = folder = Path(folder)
        self.env = {**os.environ, "SLURM_CONF": str(folder / "slurm.conf")}
        self._host, self._prefix, self._daemons = host, host.prefix if host else [], []
        node = host.name if host else "localhost"
        if host:
            host.env["SLURM_CONF"] = self.env["SLURM_CONF"]
        else:
            links = [link.split()[0] for link in _ip("-brief", "link").splitlines()]
            assert links == ["lo"], "the network is not private"
            # With loopback alone, Slurm's look-up of its own address finds nothing.
            _ip("link", "add", "name", "slurm", "up", "type", "bridge")
            _ip("address", "add", "10.78.0.1/32", "dev", "slurm")
        self._configure(node, cpus, mib, gpus)
        try:
            files = (f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed", "log"))
            self._start("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
            until((folder / "munge.socket").exists, "munged")
            self._start("slurmctld", "-D")
            self._start("slurmd", "-D", "-N", node)
            until(lambda: self.run("sinfo", "--noheader", "--format=%T", check=False) == "idle\n", "Slurm's node")
        except BaseException:
            self.close()
            raise

    def _configure(self, node, cpus, mib, gpus):
        folder = self.folder
        folder.mkdir(exist_ok=True)
        hardware = f"RealMemory={mib or 1}" + (f" Gres=gpu:{gpus}" if gpus else "")
        memory = "_Memory\nDefMemPerCPU=100" if mib else ""
        settings = _SETTINGS.format(folder=folder, node=node, cpus=cpus, memory=memory, hardware=hardware)
        (folder / "slurm.conf").write_text(settings)
        for index in range(gpus):
            os.mknod(folder / f"gpu{index}", stat.S_IFCHR, os.makedev(60, index))  # a number that no driver has
        (folder / "gres.conf").write_text("".join(f"Name=gpu File={folder}/gpu{index}\n" for index in range(gpus)))
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))

    def _start(self, *command):
        with open(self.folder / f"{command[0]}.out", "w") as output:
            options = {"env": self.env, "cwd": self.folder, "stdout": output, "stderr": output}
            self._daemons.append(subprocess.Popen([*self._prefix, *command], **options))

    def run(self, *command, check=True):
        env = self._host.env if self._host else self.env
        done = subprocess.run([*self._prefix, *command], env=env, cwd=self.folder, text=True, capture_output=True)
        assert not (check and done.returncode), f"{command} failed: {done.stderr}"
        return done.stdout

    def queue(self):
        """The state of each job that has not ended, by id."""
        return dict(map(str.split, self.run("squeue", "--noheader", "--format=%i %T").splitlines()))

    def close(self):
        for daemon in reversed(self._daemons):
            daemon.kill()
            daemon.wait()
        if not self._host:
            _ip("link", "delete", "slurm")


def _ip(*args):
    return subprocess.run(["ip", *args], check=True, text=True, capture_output=True).stdout
