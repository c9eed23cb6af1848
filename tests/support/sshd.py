"""A real sshd on a test host, with throwaway keys.

    server = Sshd(node)
    server.admit(head)
    head.run("ssh", "node", "hostname")

The system's `ssh` finds its files by /etc/passwd, so on both hosts root gets a home inside the host's own folder.
The server ends with its host's `close`, or with its own.
"""

import os
import shutil
import subprocess
from pathlib import Path
from unittest import SkipTest

from tests.support.waiting import until

_SETTINGS = """
Port {port}
AddressFamily inet
HostKey "{folder}/key"
AuthorizedKeysFile "{folder}/authorized_keys"
PidFile none
StrictModes no
UsePAM no
SetEnv {variables}
"""
_PASSED_ON = "XPARL_HOME", "XPARL_ENGINE", "PYTHONPATH"


def _program(name):
    if path := shutil.which(name, path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin"])):
        return path
    raise SkipTest(f"this test needs the program {name}")


def _public_key(private):
    if not private.exists():
        subprocess.run([_program("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-C", "", "-f", private], check=True)
    return private.with_suffix(".pub").read_text()


def _append(path, text):
    with path.open("a") as file:
        file.write(text)


def ssh_folder(host):
    """That host's ~/.ssh, where a test may write a `config`."""
    folder = host.folder / "user" / ".ssh"
    if not folder.exists():
        folder.mkdir(0o700, parents=True)
        others = [line for line in Path("/etc/passwd").read_text().splitlines(True) if not line.startswith("root:")]
        (host.folder / "passwd").write_text("".join([f"root:*:0:0::{folder.parent}:/bin/sh\n", *others]))
        host.run("mount", "--bind", host.folder / "passwd", "/etc/passwd")
    return folder


class Sshd:
    """Commands get the host's XPARL_HOME and PYTHONPATH, and `env`; their `python3` is the system's."""

    def __init__(self, host, port=22, env=(), settings=""):
        self.host, self.port, self.folder = host, port, host.folder / f"sshd-{port}"
        _program("ssh")
        self.folder.mkdir()
        self._key = _public_key(self.folder / "key")
        ssh_folder(host)
        variables = {name: host.env[name] for name in _PASSED_ON} | dict(env)
        quoted = " ".join(f'"{name}={value}"' for name, value in variables.items())
        (self.folder / "config").write_text(
            _SETTINGS.format(port=port, folder=self.folder, variables=quoted) + settings
        )
        host.run("mkdir", "-p", "/run/sshd")
        log = self.folder / "log"
        self._process = host.start_program(_program("sshd"), "-D", "-f", self.folder / "config", "-E", log)
        until(lambda: log.exists() and "Server listening" in log.read_text(), f"sshd; see {log}")

    def admit(self, client):
        """Let that host log in without a question."""
        self.authorize(client)
        self.introduce(client)

    def authorize(self, client):
        _append(self.folder / "authorized_keys", _public_key(ssh_folder(client) / "id_ed25519"))

    def introduce(self, client):
        """Put this server's key among the client's known hosts."""
        names = [name if self.port == 22 else f"[{name}]:{self.port}" for name in (self.host.name, self.host.ip)]
        _append(ssh_folder(client) / "known_hosts", f"{','.join(names)} {self._key}")

    def close(self):
        self._process.kill()
        self._process.wait()
