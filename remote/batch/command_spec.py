"""A command and its options, and the jobs that they make."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import msgspec

from remote.batch import variables
from remote.credentials import tokens
from remote.files import bundle
from remote.protocol import limits
from remote.protocol import messages as m
from remote.protocol.records import Command, JobSpec, Variables, printable
from remote.resources import Resources, format_size
from remote.shipping.files import selection

PLACEHOLDER = "{}"


class CommandItem(NamedTuple):
    """What sets one job apart from the others of its submission. `text` is what `{}` and `XPARL_ITEM` give."""

    text: str
    is_file: bool = False
    arguments: tuple[str, ...] = ()
    """These are appended to a command that has no `{}`."""


class JobTemplate(NamedTuple):
    """What some jobs have in common, and the blobs that it names, by digest."""

    spec: JobSpec
    blobs: dict[str, bytes]
    secrets: Variables = ()


@dataclass(frozen=True)
class CommandSpec:
    argv: tuple[str, ...]
    resources: Resources
    name: str = ""
    env: tuple[tuple[bytes, bytes], ...] = ()
    files: Mapping[str, Path] = field(default_factory=dict)
    """What `--files` matched, by the name that each has in the job's folder."""
    time_limit_s: float = 0.0
    retries: int = 0
    after: tuple[str, ...] = ()
    """The jobs to wait for, as ids, id prefixes or names."""
    image: str = ""
    data_image: str = ""
    packages: tuple[str, ...] = ()

    @property
    def label(self) -> str:
        return self.name or printable(os.path.basename(self.argv[0]), 200)

    @property
    def has_placeholder(self) -> bool:
        return any(PLACEHOLDER in word for word in self.argv)

    def task(self, item: CommandItem | None = None, job: str | None = None, fill: bool = True) -> m.Task:
        """Make one job's own part. Without an item or `fill`, `{}` stays, since `find` and Python also use it."""
        words = self.argv
        if item and fill and self.has_placeholder:
            # A file's name must not pass for an option.
            guard = "./" if item.is_file and item.text.startswith("-") else ""
            words = tuple(guard * word.startswith(PLACEHOLDER) + word.replace(PLACEHOLDER, item.text) for word in words)
        elif item:
            words += item.arguments
        text = item.text if item else ""
        task = m.Task(job or tokens.new_id(), tuple(map(os.fsencode, words)), os.fsencode(text))
        if size_of(task) > limits.COMMAND_BYTES:
            which = f" for {text[:40]!r}" if item else ""
            raise ValueError(f"the command{which} is over the limit of {format_size(limits.COMMAND_BYTES)}")
        return task

    def template(self, inputs: Mapping[str, Path] | None = None, after: Sequence[str] = ()) -> JobTemplate:
        """Pack the files. Jobs with files run in private folders, and others here, with this process's variables.

        `after` has the whole ids that `self.after` stands for.
        """
        files = {**self.files, **(inputs or {})}
        own = None if files or self.image else variables.inherited()  # a container has its image's variables
        data = selection.pack(files) if files else own.blob if own else b""
        digest = bundle.digest_of(data)
        command = Command(
            environment=digest if own else None,
            variables=own.fingerprint if own else "",
            time_limit_s=self.time_limit_s,
            retries=self.retries,
            after=tuple(after),
            image=self.image,
            data_image=self.data_image,
        )
        spec = JobSpec(
            id=tokens.new_id(),
            label=self.label,
            resources=msgspec.structs.replace(self.resources, container=bool(self.image)),
            env=self.env,
            cwd=b"" if files else os.getcwdb(),
            bundle=digest if files else None,
            command=command,
            packages=self.packages,
        )
        return JobTemplate(spec, {digest: data}, own.secrets if own else ())


def size_of(task: m.Task) -> int:
    """Return the task's size in bytes, as the master counts it."""
    return sum(map(len, task.argv)) + len(task.item) + 8 * (len(task.argv) + 1)
