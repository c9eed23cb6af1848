"""Describes a command's containers. The worker and the keeper both use this to run or remove them."""

from __future__ import annotations

import os
from pathlib import Path

import msgspec

ENGINES = ("podman", "docker")
ENGINE_TIMEOUT_S = 60.0


class Container(msgspec.Struct):
    record: bytes
    """The path of a private file, NAME.ENGINE, that holds the containers' variables and exists while they may."""
    run: list[bytes]
    fill_data: list[bytes] = []
    """The command that fills /data before `run`, if there is a data image."""
    fetch: list[bytes] = []
    """The command that pulls the images before all else, if the engine may need help to find one."""

    @property
    def path(self) -> Path:
        return Path(os.fsdecode(self.record))


def data_name(name: str) -> str:
    return f"{name}-data"


def removals(record: Path) -> list[list[str]]:
    """Return the commands that remove the containers. The owner of /data goes last, or its volume would stay."""
    engine = record.suffix[1:]
    remove = [engine, "rm", "--force", "--volumes", *(["--ignore"] if engine == "podman" else [])]
    return [[*remove, record.stem], [*remove, data_name(record.stem)]]
