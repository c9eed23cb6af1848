"""Turns a command and its grant into the arguments and the variables of `podman run` or `docker run`."""

from __future__ import annotations

import contextlib
import os
import pwd
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from remote.job_protocol import container
from remote.protocol.records import UNBUFFERED, Command, Gpu, Grant
from remote.resources import UNIT
from remote.system import host
from remote.worker.containers.engine_abilities import Abilities

CDI_FOLDERS = Path("/etc/cdi"), Path("/var/run/cdi")
_IMAGE = re.compile(r"[A-Za-z0-9][!-~]*")
_LEAST_CPUS = 0.01
"""The kernel accepts no smaller CPU quota."""
_WITH_REGISTRY = re.compile(r"([^/]*[.:][^/]*|localhost)/.*")
_FETCH = """for image; do
    podman image exists -- "$image" || said=$(podman pull --quiet -- "$image" 2>&1) ||
        case $said in *short-name*) podman pull -- "docker.io/$image" >&2;; esac
done"""
"""Pulls from Docker Hub, as Docker would, a short name that Podman's images, aliases and registries do not resolve."""


class RunArguments(NamedTuple):
    container: container.Container
    env_file: bytes
    passed: dict[bytes, bytes]
    """The variables that a file of UTF-8 lines cannot hold. The engine takes them from its own environment."""


def plan(
    record: Path,
    abilities: Abilities,
    command: Command,
    grant: Grant,
    gpus: Sequence[Gpu],
    env: Mapping[bytes, bytes],
    folder: str,
    mounted_at: str,
) -> RunArguments:
    """Plan the run. No variable's value becomes an argument, where every user of the machine could read it."""
    images = list(filter(None, (command.image, command.data_image)))
    for image in images:
        if not _IMAGE.fullmatch(image):
            raise ValueError(f"{image!r} is no image name")
    name, engine = record.stem, record.suffix[1:]
    # Outside the container, both are the worker's Unix user, who can then read and remove what the job wrote.
    uid, gid = (0, 0) if abilities.rootless else (os.geteuid(), os.getegid())
    env = {**UNBUFFERED, **_user_variables(uid), **env, **_gpu_variables(engine, gpus)}
    # The "host" network of rootless Docker is its daemon's, which reaches this machine only as another host would.
    bridged = abilities.rootless and engine == "docker"
    if bridged:
        env |= _address_from_outside(env)
    passed = {key: value for key, value in env.items() if not os.fsdecode(value).isprintable()}
    lines = b"".join(b"%s=%s\n" % pair for pair in env.items() if pair[0] not in passed)
    common = [
        *(engine, "run", "--stop-timeout=0", "--log-driver=none", "--security-opt=label=disable"),
        f"--network={'bridge' if bridged else 'host'}",
        *(["--http-proxy=false"] if engine == "podman" else []),  # The worker's proxy variables may hold a password.
        *_limits(grant, abilities),
        f"--env-file={record}",
        *(f"--env={os.fsdecode(key)}" for key in passed),
    ]
    mount = ",".join(map(_csv_field, ("type=bind", f"source={folder}", f"target={mounted_at}")))
    run = [*common, f"--name={name}", f"--user={uid}:{gid}", f"--mount={mount}", f"--workdir={mounted_at}"]
    run += [*_gpu_flags(engine, gpus), *_group_flags(abilities)]
    port = env.get(b"XPARL_PORT", b"").decode()
    if bridged and port:
        run.append(f"--publish={port}:{port}")
    fill: list[str] = []
    if command.data_image:
        data = container.data_name(name)
        no_gpus = ["--env=NVIDIA_VISIBLE_DEVICES=void", "--env=CUDA_VISIBLE_DEVICES="]
        fill = [*common, *no_gpus, f"--name={data}", "--volume=/data", "--", command.data_image]
        run.append(f"--volumes-from={data}")
    argv = [*map(os.fsencode, (*run, "--", command.image)), *command.argv]
    short = [image for image in images if engine == "podman" and not _WITH_REGISTRY.fullmatch(image)]
    fetch = ["/bin/sh", "-c", _FETCH, "sh", *short] if short else []
    steps = container.Container(os.fsencode(record), argv, list(map(os.fsencode, fill)), list(map(os.fsencode, fetch)))
    return RunArguments(steps, lines, passed)


def _user_variables(uid: int) -> dict[bytes, bytes]:
    """Set a name and a home. For a user that the image does not know, `getpass.getuser` fails and the home is `/`."""
    try:
        name = os.fsencode(pwd.getpwuid(uid).pw_name)
    except KeyError:
        name = b"%d" % uid
    return {b"USER": name, b"LOGNAME": name} | ({b"HOME": b"/tmp"} if uid else {})


def _group_flags(abilities: Abilities) -> list[str]:
    """Keep the user's other groups, since a project's folder is often open only to one of those."""
    if abilities.rootless:
        return ["--group-add=keep-groups"] if abilities.keeps_groups else []
    return [f"--group-add={group}" for group in sorted(set(os.getgroups()) - {os.getegid()})]


def _address_from_outside(env: Mapping[bytes, bytes]) -> dict[bytes, bytes]:
    address = host.Address.parse(env[b"XPARL_ADDRESS"].decode())
    if not host.is_loopback(address.host):
        return {}
    return {b"XPARL_ADDRESS": str(host.Address(env[b"XPARL_JOB_IP"].decode(), address.port)).encode()}


def _limits(grant: Grant, abilities: Abilities) -> list[str]:
    # The default of 64 MiB for /dev/shm is too little for data loaders. What is put there counts as memory.
    flags = [f"--shm-size={grant.memory or psutil.virtual_memory().total // 2}"]
    if grant.cpu and abilities.limits_cpu:  # A worker may offer more CPUs than it has, which Docker refuses.
        flags.append(f"--cpus={min(max(grant.cpu / UNIT, _LEAST_CPUS), os.cpu_count() or 1):.4f}")
    if grant.memory and abilities.limits_memory:
        flags += [f"--memory={grant.memory}", f"--memory-swap={grant.memory}"]
    return flags


def _gpu_flags(engine: str, gpus: Sequence[Gpu]) -> list[str]:
    if engine == "podman":
        return [f"--device=nvidia.com/gpu={_cdi_name(gpu)}" for gpu in gpus]
    return ["--gpus=" + _csv_field("device=" + ",".join(gpu.uuid for gpu in gpus))] if gpus else []


def _cdi_name(gpu: Gpu) -> str:
    """Return the GPU's UUID if a CDI specification has it, or else its index, which is all that older ones have.

    The index can be wrong, since a specification numbers all GPUs and the worker only those that it can see.
    """
    entry = re.compile(rb"""name"?: *["']?""" + re.escape(gpu.uuid.encode()))
    for folder in CDI_FOLDERS:
        for path in folder.glob("*"):
            with contextlib.suppress(OSError):
                if entry.search(path.read_bytes()):
                    return gpu.uuid
    return str(gpu.index)


def _gpu_variables(engine: str, gpus: Sequence[Gpu]) -> dict[bytes, bytes]:
    """Number the GPUs from 0, as the container sees them, and override CUDA images' request for all GPUs."""
    wanted = ",".join(gpu.uuid for gpu in gpus) if gpus and engine == "docker" else "void"
    return {
        b"CUDA_VISIBLE_DEVICES": ",".join(map(str, range(len(gpus)))).encode(),
        b"NVIDIA_VISIBLE_DEVICES": wanted.encode(),
    }


def _csv_field(text: str) -> str:
    return '"' + text.replace('"', '""') + '"' if set(text) & set(',"\n') else text
