"""The file in which `iterate` keeps its latest round.

Format 1 is three lines and a pickle of (state, total). The lines are the format's name and number, the SHA-256 of all
that follows it, and a `_Header` as JSON.
"""

from __future__ import annotations

import contextlib
import glob
import hashlib
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Generic, TypeVar

import msgspec

from remote.calls.pickling import errors, values
from remote.system.atomic import PartialFile

S = TypeVar("S")
T = TypeVar("T")

_NAME = b"xparl checkpoint "
_FORMAT = b"1"
_PYTHON = "{}.{}".format(*sys.version_info)


@dataclass(frozen=True)
class Result(Generic[S, T]):
    """Where a run stands after a round. `rounds` includes those before a checkpoint."""

    state: S
    total: T
    rounds: int
    converged: bool


class _Header(msgspec.Struct):
    data: str
    """The data's fingerprint."""
    rounds: int
    converged: bool
    python: str | None
    """The version that the pickle's bytecode is for, if it has any."""


class Checkpoint:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"checkpoint must be a file's path, not {path!r}")
        self.path = Path(path).expanduser().resolve()
        self._stored: tuple[_Header, bytes] | None = None

    def open(self) -> None:
        """Find out, before any work is done, whether the file is sound."""
        if self.path.exists() and not self.path.is_file():
            raise ValueError(f"checkpoint must be a file's path, and {self.path} is a folder or a device")
        with contextlib.suppress(FileNotFoundError), self.path.open("rb") as file:
            self._stored = self._read(file)

    def _read(self, file: BinaryIO) -> tuple[_Header, bytes] | None:
        first = file.readline(100)
        if not first:  # as from `touch` or `mkstemp`
            return None
        if not first.startswith(_NAME):
            raise self._refusal("is some other kind of file", "Give another path")
        version = first.removeprefix(_NAME).strip()
        if version.isdigit() and version != _FORMAT:
            raise self._refusal(f"has format {int(version)}, which is from a later xparl", "Upgrade xparl")
        checksum, line, body = file.readline(), file.readline(), file.read()
        if checksum != _checksum(line, body):
            raise self._refusal("is damaged")
        return msgspec.json.decode(line, type=_Header), body

    def resume(self, data: str) -> Result[Any, Any] | None:
        """The stored round, if there is one. `data` is the fingerprint of this run's data."""
        stored, self._stored = self._stored, None
        if stored is None:
            return None
        header, body = stored
        if header.data != data:
            raise self._refusal("was made from other data")
        if header.python not in (None, _PYTHON):
            raise self._refusal(f"holds code for Python {header.python}, and this is {_PYTHON}")
        try:
            state, total = values.load(body)
        except Exception as error:
            raise self._refusal(f"cannot be loaded by this program ({errors.summary(error)})") from error
        return Result(state, total, header.rounds, header.converged)

    def prepare(self) -> None:
        """Clear away the draft of a program that was killed while writing, and fail now if writing would."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        for draft in self.path.parent.glob(f".{glob.escape(self.path.name)}.{'[0-9a-f]' * 8}.part"):
            draft.unlink(missing_ok=True)
        with self._draft():
            pass

    def save(self, data: str, result: Result[Any, Any]) -> None:
        body, has_code = values.dump_checkpoint((result.state, result.total))
        header = _Header(data, result.rounds, result.converged, _PYTHON if has_code else None)
        line = msgspec.json.encode(header) + b"\n"
        with self._draft() as draft:
            draft.file.writelines([_NAME + _FORMAT + b"\n", _checksum(line, body), line, body])
            draft.commit(self.path, synced=True)

    @contextlib.contextmanager
    def _draft(self) -> Iterator[PartialFile]:
        try:
            with PartialFile(self.path.parent, 0o666, f".{self.path.name}.{os.urandom(4).hex()}.part") as draft:
                yield draft
        except OSError as error:
            raise OSError(error.errno, f"cannot write the checkpoint {self.path}: {error.strerror}") from None

    def _refusal(self, problem: str, advice: str = "To start afresh, delete it or give another path") -> ValueError:
        return ValueError(f"the checkpoint {self.path} {problem}. {advice}")


def _checksum(line: bytes, body: bytes) -> bytes:
    hasher = hashlib.sha256(line)
    hasher.update(body)
    return hasher.hexdigest().encode() + b"\n"
