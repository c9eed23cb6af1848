"""What a worker asks of a builder, and how it derives that from a job."""

from __future__ import annotations

import os

import msgspec

from remote.job_protocol import messages as job_messages
from remote.protocol.records import JobSpec, Variables
from remote.shipping.packages import is_python


class BuildRequest(msgspec.Struct, frozen=True):
    """Jobs with equal requests share one builder."""

    requirements: tuple[str, ...]
    pythons: tuple[bytes, ...]
    """The paths or names of interpreters. The environment is built on the first that exists."""
    variables: Variables
    """The job's variables, which say where interpreters and packages are found."""
    cwd: bytes = b""


def for_actor(spec: JobSpec, python: str) -> BuildRequest:
    return BuildRequest(spec.packages, (os.fsencode(python),), spec.env)


def for_command(spec: JobSpec, environment_file: bytes, workers_python: str) -> BuildRequest:
    """Build on the interpreter that the command names, or else on the `python` that it would find."""
    assert spec.command
    variables: dict[bytes, bytes] = {}
    if environment_file:
        with open(environment_file, "rb") as file:
            variables.update(msgspec.msgpack.decode(file.read(), type=job_messages.Variables))
    variables.update(spec.env)
    program = spec.command.argv[0]
    pythons: tuple[bytes, ...] = b"python", b"python3", os.fsencode(workers_python)
    if program in pythons[:2]:
        pythons = program, *pythons
    elif is_python(program):
        pythons = (program,)
    return BuildRequest(spec.packages, pythons, tuple(variables.items()), spec.cwd)
