"""A command's containers, and how the engine is told to run and remove them. Worker and keeper both need this."""

from __future__ import annotations

import os
from pathlib import Path

import msgspec

ENGINES = ("podman", "docker")
ENGINE_TIMEOUT_S = 60.0


class Container(msgspec.Struct):
    record: bytes
    """A private file, NAME.ENGINE, that is there for as long as the containers may be. It holds their variables."""
    run: list[bytes]
    fill_data: list[bytes] = []
    """Runs before `run`, if there is a data image."""
    fetch: list[bytes] = []
    """Runs first of all, if the engine may need help to find an image."""

    @property
    def path(self) -> Path:
        return Path(os.fsdecode(self.record))


def data_name(name: str) -> str:
    return f"{name}-data"


def removals(record: Path) -> list[list[str]]:
    """Commands that succeed once the containers are gone. The owner of /data goes last, or its volume would stay."""
    engine = record.suffix[1:]
    remove = [engine, "rm", "--force", "--volumes", *(["--ignore"] if engine == "podman" else [])]
    return [[*remove, record.stem], [*remove, data_name(record.stem)]]
