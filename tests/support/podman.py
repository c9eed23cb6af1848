"""Real Podman on a test host, with a store and cgroups of its own. A wrapper on the host's PATH sees to that."""

import contextlib
import json
import shutil
import subprocess
import tarfile
import uuid
from pathlib import Path
from unittest import SkipTest

_PROGRAMS = ("podman", "runc", "busybox")
_APPLETS = ("sh", "cat", "echo", "env", "sleep", "true", "touch", "printf", "tail", "pwd")
_WRAPPER = """#!/bin/sh
printf '%s\\n' "$*" >> {folder}/calls
verb=$1
shift
[ ! -e {folder}/fail-$verb ] || {{ echo "told to fail" >&2; exit 125; }}
[ $verb != info ] || [ ! -e {folder}/info ] || exec cat {folder}/info
export CONTAINERS_REGISTRIES_CONF={folder}/registries.conf
for last; do :; done
case $verb:$last in
    pull:docker.io/team/published) verb=import; set -- {folder}/box.tar "$last";;
    pull:*.*/*) echo "the tests have no such registry: $last" >&2; exit 125;;
esac
if [ $verb = run ]; then
    for word; do
        shift
        [ "$word" = --network=host ] || set -- "$@" "$word"
    done
    set -- --pull=never --network=none --cgroups=no-conmon --memory=64m --cgroup-parent=/{cgroup} {ulimits} "$@"
fi
exec {podman} --root /tmp/podman/root --runroot /tmp/podman/run --tmpdir /tmp/podman/tmp --storage-driver vfs \\
    --network-config-dir /tmp/podman/networks --runtime runc --cgroup-manager cgroupfs --events-backend file $verb "$@"
"""
_ULIMITS = "--ulimit nofile=1024:1024 --ulimit nproc=1024:1024"
"""Podman's defaults may be above the limits of whatever runs the tests."""


class Podman:
    """It has the image `box`, which is BusyBox, and no registries. The wrapper stands in for Docker Hub."""

    def __init__(self, host):
        if missing := [program for program in _PROGRAMS if not shutil.which(program)]:
            raise SkipTest(f"containers need these programs: {', '.join(missing)}")
        self._host, self.folder, self._cgroup = host, host.folder / "podman", f"xparl-test-{uuid.uuid4().hex[:12]}"
        self.folder.mkdir()
        (self.folder / "registries.conf").touch()
        host.run("mount", "-t", "tmpfs", "tmpfs", "/var/lib")  # it keeps a cache there, whatever its --root
        self._wrapper = self.folder / "podman"
        self._wrapper.write_text(
            _WRAPPER.format(folder=self.folder, cgroup=self._cgroup, podman=shutil.which("podman"), ulimits=_ULIMITS)
        )
        self._wrapper.chmod(0o755)
        host.env.update(PATH=f"{self.folder}:{host.env['PATH']}", XPARL_ENGINE="podman")
        with tarfile.open(self.folder / "box.tar", "w") as archive:
            archive.add(shutil.which("busybox"), "bin/busybox")
            archive.add(__file__, "data/built-in")
            for applet in _APPLETS:
                link = tarfile.TarInfo(f"bin/{applet}")
                link.type, link.linkname = tarfile.SYMTYPE, "busybox"
                archive.addfile(link)
        self.image("box")

    def __call__(self, *args):
        return self._host.run(self._wrapper, *args)

    def image(self, name, *changes):
        self("import", *(f"--change={change}" for change in changes), self.folder / "box.tar", name)

    def containers(self):
        return self("ps", "--all", "--format", "{{.Names}}").split()

    def calls(self):
        return (self.folder / "calls").read_text(errors="replace")

    @contextlib.contextmanager
    def failing(self, verb):
        (flag := self.folder / f"fail-{verb}").touch()
        try:
            yield
        finally:
            flag.unlink()

    @contextlib.contextmanager
    def without_controllers(self):
        """`info` answers as for a user who has no cgroups to give out."""
        info = json.loads(self("info", "--format=json"))
        info["host"]["security"]["rootless"], info["host"]["cgroupControllers"] = True, []
        (answer := self.folder / "info").write_text(json.dumps(info))
        try:
            yield
        finally:
            answer.unlink()

    def remove_cgroups(self):
        """Once the host is closed."""
        for top in (*Path("/sys/fs/cgroup").glob(self._cgroup), *Path("/sys/fs/cgroup").glob(f"*/{self._cgroup}")):
            if top.exists():
                subprocess.run(["find", top, "-depth", "-type", "d", "-delete"], check=True)
