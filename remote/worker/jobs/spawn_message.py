"""Builds the `Spawn` message, which tells a keeper everything about the job that it must start."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

from remote.access import find_master
from remote.credentials import tokens
from remote.job_protocol.messages import CommandProgram, Spawn, heritable
from remote.protocol.messages import Launch
from remote.protocol.records import Gpu, WorkerSpec
from remote.worker.containers import run_arguments
from remote.worker.containers.engine import Engine
from remote.worker.jobs import templates
from remote.worker.jobs.command_process import CommandProcess
from remote.worker.options import WorkerOptions
from remote.worker.state import WorkerState

_PRIVATE_MOUNT = "/work"


class JobContext(NamedTuple):
    """What all jobs of one worker have in common."""

    access: find_master.Access
    options: WorkerOptions
    folder: Path
    socket_folder: Path
    bind_host: str

    def ipc_path(self, launch: Launch) -> bytes:
        return os.fsencode(f"{self.socket_folder}/{launch.spec.id}.{launch.attempt}")

    def blob_path(self, digest: str | None) -> bytes:
        return os.fsencode(f"{self.folder}/bundles/{digest}") if digest else b""


def granted_gpus(worker: WorkerSpec, launch: Launch) -> list[Gpu]:
    granted = {share.uuid for share in launch.grant.gpus}
    return [gpu for gpu in worker.gpus if gpu.uuid in granted]


def build(launch: Launch, context: JobContext, state: WorkerState, claim: Path, keys: list[bytes]) -> Spawn:
    spec, shipped = launch.spec, context.blob_path(launch.spec.bundle)
    gpus = sorted(granted_gpus(state.spec, launch), key=lambda gpu: gpu.index)
    # Libraries call `int` on these entries, so UUIDs are used only if CUDA may number the GPUs differently from NVML.
    by_uuid = any(load.index_differs for load in state.load.gpus)
    env = {
        "CUDA_VISIBLE_DEVICES": ",".join(gpu.uuid if by_uuid else str(gpu.index) for gpu in gpus),
        "XPARL_ADDRESS": str(context.access.address),
        "XPARL_ATTEMPT": str(launch.attempt),
        "XPARL_JOB_ID": spec.id,
        "XPARL_JOB_GPUS": ",".join(str(gpu.index) for gpu in gpus),
        "XPARL_JOB_IP": state.spec.ip,
        "XPARL_JOB_BUNDLE": "" if spec.follows_client else spec.bundle or "",
        find_master.JOB_TOKEN: tokens.Token("user", context.access.token.master_key, launch.secret).reveal(),
        find_master.JOB_CALL_SECRET: launch.call_secret.hex(),
    }
    return Spawn(
        job=spec.id,
        attempt=launch.attempt,
        label=spec.name or spec.label,
        env=[(name.encode(), value.encode()) for name, value in env.items()],
        folder=os.fsencode(claim.with_name("files")),
        claim=os.fsencode(claim),
        cwd=spec.cwd,
        bundle=b"" if spec.follows_client else shipped,
        named_files=shipped if spec.follows_client else b"",
        code=context.blob_path(spec.code),
        constructor=context.blob_path(spec.constructor),
        concurrency=spec.interface.concurrency,
        ipc=context.ipc_path(launch),
        bind_host=context.bind_host,
        ports=context.options.ports,
        listener_secret=b"" if spec.command else tokens.new_secret(),
        keys=[] if spec.command else keys,
        settings=state.settings,
    )


def add_command(spawn: Spawn, process: CommandProcess, context: JobContext, worker: WorkerSpec, engine: Engine) -> None:
    """Claim a port for a command, and add its program to `spawn`. A command with an image runs in a container."""
    launch, command = process.launch, process.launch.spec.command
    assert command
    process.claim_port(context.options.ports)
    spawn.env += [*templates.JOB_VARIABLES.items(), (b"XPARL_ITEM", command.item)]
    if process.port:
        spawn.env.append((b"XPARL_PORT", b"%d" % process.port))
    threads, env = templates.thread_variables(templates.thread_count(launch.spec)), list(launch.spec.env)
    if not command.image:
        environment = context.blob_path(command.environment)
        spawn.program = CommandProgram(
            command.argv, environment, threads, env, process.port, resumes=launch.resumes, packages=process.packages
        )
        return
    if not engine.name:
        raise OSError("there is no container engine")
    plan = run_arguments.plan(
        record=engine.record_path(f"xparl-{spawn.job}-{spawn.attempt}-{worker.id}"),
        abilities=engine.abilities,
        command=command,
        grant=launch.grant,
        gpus=granted_gpus(worker, launch),
        env=heritable(dict(threads + env)) | dict(spawn.env),
        folder=os.fsdecode(spawn.cwd or spawn.folder),
        mounted_at=os.fsdecode(spawn.cwd) or _PRIVATE_MOUNT,
    )
    process.record_containers(engine, plan)
    # The job's variables go to the container. The engine runs with the worker's, which say where its images are.
    spawn.env = list(plan.passed.items())
    spawn.program = CommandProgram((), b"", [], [], process.port, plan.container, launch.resumes)
