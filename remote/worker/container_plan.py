"""A grant and an image, as the arguments and the variables of `podman run` or `docker run`."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from remote.resources import UNIT
from remote.wire import container
from remote.wire.records import UNBUFFERED, Card, Command, Grant

_IMAGE = re.compile(r"[A-Za-z0-9][!-~]*")
_LEAST_CPUS = 0.01
"""The kernel takes no smaller quota."""


class Plan(NamedTuple):
    container: container.Container
    env_file: bytes
    passed: dict[bytes, bytes]
    """Variables that a file of UTF-8 lines cannot hold. The engine takes them from its own environment."""


def plan(
    record: Path,
    rootless: bool,
    command: Command,
    grant: Grant,
    cards: Sequence[Card],
    env: Mapping[bytes, bytes],
    folder: str,
    mounted_at: str,
) -> Plan:
    """No variable's value becomes an argument, where every user of the machine could read it."""
    for image in filter(None, (command.image, command.data_image)):
        if not _IMAGE.fullmatch(image):
            raise ValueError(f"{image!r} is no image name")
    name, engine = record.stem, record.suffix[1:]
    env = {**UNBUFFERED, **env, **_gpu_variables(engine, cards)}
    passed = {key: value for key, value in env.items() if not os.fsdecode(value).isprintable()}
    lines = b"".join(b"%s=%s\n" % pair for pair in env.items() if pair[0] not in passed)
    common = [
        *(engine, "run", "--network=host", "--stop-timeout=0", "--log-driver=none", "--security-opt=label=disable"),
        *_limits(grant),
        f"--env-file={record}",
        *(f"--env={os.fsdecode(key)}" for key in passed),
    ]
    # Either way this is the worker's Unix user outside, who can then read and remove what the job wrote.
    user = "0:0" if rootless else f"{os.geteuid()}:{os.getegid()}"
    mount = ",".join(map(_csv_field, ("type=bind", f"source={folder}", f"target={mounted_at}")))
    run = [*common, f"--name={name}", f"--user={user}", f"--mount={mount}", f"--workdir={mounted_at}"]
    run += _gpu_flags(engine, cards)
    fill: list[str] = []
    if command.data_image:
        data = container.data_name(name)
        no_gpus = ["--env=NVIDIA_VISIBLE_DEVICES=void", "--env=CUDA_VISIBLE_DEVICES="]
        fill = [*common, *no_gpus, f"--name={data}", "--volume=/data", "--", command.data_image]
        run.append(f"--volumes-from={data}")
    argv = [*map(os.fsencode, (*run, "--", command.image)), *command.argv]
    return Plan(container.Container(os.fsencode(record), argv, list(map(os.fsencode, fill))), lines, passed)


def _limits(grant: Grant) -> list[str]:
    # The default of 64 MiB for /dev/shm is too little for data loaders. What is put there counts as memory.
    flags = [f"--shm-size={grant.memory or psutil.virtual_memory().total // 2}"]
    if grant.cpu:  # Docker refuses more than the machine has, which a worker may offer
        flags.append(f"--cpus={min(max(grant.cpu / UNIT, _LEAST_CPUS), os.cpu_count() or 1):.4f}")
    if grant.memory:
        flags += [f"--memory={grant.memory}", f"--memory-swap={grant.memory}"]
    return flags


def _gpu_flags(engine: str, cards: Sequence[Card]) -> list[str]:
    if engine == "podman":
        return [f"--device=nvidia.com/gpu={card.index}" for card in cards]
    return ["--gpus=" + _csv_field("device=" + ",".join(card.uuid for card in cards))] if cards else []


def _gpu_variables(engine: str, cards: Sequence[Card]) -> dict[bytes, bytes]:
    """Inside, the cards count from 0. CUDA images ask NVIDIA's runtime for all of them, unless that is overridden."""
    wanted = ",".join(card.uuid for card in cards) if cards and engine == "docker" else "void"
    return {
        b"CUDA_VISIBLE_DEVICES": ",".join(map(str, range(len(cards)))).encode(),
        b"NVIDIA_VISIBLE_DEVICES": wanted.encode(),
    }


def _csv_field(text: str) -> str:
    return '"' + text.replace('"', '""') + '"' if set(text) & set(',"\n') else text
