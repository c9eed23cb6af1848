"""A real Slurm of one node. Start it only inside private namespaces, whose host name is localhost."""

import os
import shutil
import subprocess
from pathlib import Path

from tests.support.waiting import until

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "squeue", "sinfo", "scancel")
_SETTINGS = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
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
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0
MaxArraySize=10001
NodeName=localhost NodeAddr=127.0.0.1 CPUs={cpus}
PartitionName=all Nodes=localhost Default=YES State=UP
"""


def missing():
    return [program for program in PROGRAMS if not shutil.which(program)]


class Slurm:
    def __init__(self, folder, cpus):
        assert [link.split()[0] for link in _ip("-brief", "link").splitlines()] == ["lo"], "the network is not private"
        self.folder = folder = Path(folder)
        self.env = {**os.environ, "SLURM_CONF": str(folder / "slurm.conf")}
        (folder / "slurm.conf").write_text(_SETTINGS.format(folder=folder, cpus=cpus))
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))
        self._daemons = []
        # With loopback alone, Slurm's look-up of its own address finds nothing.
        _ip("link", "add", "name", "slurm", "up", "type", "bridge")
        _ip("address", "add", "10.78.0.1/32", "dev", "slurm")
        try:
            files = (f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed", "log"))
            self._start("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
            until((folder / "munge.socket").exists, "munged")
            self._start("slurmctld", "-D")
            self._start("slurmd", "-D", "-N", "localhost")
            until(lambda: self.run("sinfo", "--noheader", "--format=%T", check=False) == "idle\n", "Slurm's node")
        except BaseException:
            self.close()
            raise

    def _start(self, *command):
        with open(self.folder / f"{command[0]}.out", "w") as output:
            self._daemons.append(subprocess.Popen(command, env=self.env, stdout=output, stderr=output))

    def run(self, *command, check=True):
        done = subprocess.run(command, env=self.env, cwd=self.folder, text=True, capture_output=True)
        assert not (check and done.returncode), f"{command} failed: {done.stderr}"
        return done.stdout

    def close(self):
        for daemon in reversed(self._daemons):
            daemon.kill()
            daemon.wait()
        _ip("link", "delete", "slurm")


def _ip(*args):
    return subprocess.run(["ip", *args], check=True, text=True, capture_output=True).stdout
