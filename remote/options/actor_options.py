"""The options of `remote_class`: checked where they are written, and turned into a job's request."""

from __future__ import annotations

import difflib
import numbers
import os
import sys
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypedDict, get_args

from remote.protocol import limits
from remote.protocol.records import Group, Interface, JobSpec, printable
from remote.resources import UNIT, Priority, Resources, parse_count, parse_duration, parse_size
from remote.system import host


class Options(TypedDict, total=False):
    """What `remote_class` takes. docs/reference.md explains each."""

    wait: bool
    n_cpu: float | None
    n_gpu: float
    gpu_memory: float | str | None
    gpu_model: str | None
    host: str | None
    max_memory: float | str | None
    priority: Priority
    start_timeout: float | str
    python: str | os.PathLike[str] | None
    env: Mapping[str, str] | None
    cwd: str | os.PathLike[str] | None
    private_folder: bool
    name: str | None
    detached: bool
    max_restarts: int
    max_concurrency: int


Checked = dict[str, Any]
"""Options in the units that the cluster counts in. None stands for the default."""

_RESERVED_VARIABLES = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "XPARL_TOKEN")


def _flag(value: Any, what: str) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{what} must be True or False, not {value!r}")
    return value


def _text(value: Any, what: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{what} must be text, not {value!r}")
    if not 0 < len(value) <= 200 or not value.isprintable():
        raise ValueError(f"{what} must be 1 to 200 printable characters, not {value!r}")
    return value


def whole_number(least: int) -> Callable[[Any, str], int]:
    def check(value: Any, what: str) -> int:
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise TypeError(f"{what} must be a whole number, not {value!r}")
        if not least <= int(value) <= 1 << 62:
            raise ValueError(f"{what} must be {least} or more, not {value!r}")
        return int(value)

    return check


def _path(value: Any, what: str) -> bytes:
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{what} must be a path, not {value!r}")
    path = os.fspath(value)
    if not path or "\0" in path:
        raise ValueError(f"{what} must be a path, not {value!r}")
    for_the_worker = path.startswith("~") or (what == "python" and os.sep not in path)
    return os.fsencode(path if for_the_worker else os.path.abspath(path))


def _env(value: Any, what: str) -> tuple[tuple[bytes, bytes], ...]:
    if not isinstance(value, Mapping):
        raise TypeError(f"env must be a mapping of names to values, not {type(value).__name__}")
    pairs = []
    for name, setting in value.items():
        if not isinstance(name, str) or not isinstance(setting, str | os.PathLike | numbers.Real):
            raise TypeError(f"env must map names to text, and {name!r} does not")
        text = os.fspath(setting) if isinstance(setting, os.PathLike) else str(setting)
        if not name or "=" in name or "\0" in name + text:
            raise ValueError(f"env cannot hold the variable {name!r}: a name has no '=', and nothing has a NUL")
        if name in _RESERVED_VARIABLES or name.startswith("XPARL_JOB_"):
            warnings.warn(f"env cannot set {name}, which the cluster decides; it is left out", stacklevel=4)
        else:
            pairs.append((os.fsencode(name), os.fsencode(text)))
    if sum(len(name) + len(text) + 8 for name, text in pairs) > limits.ENV_BYTES:
        raise ValueError(f"env is over the limit of {limits.ENV_BYTES} bytes")
    return tuple(sorted(pairs))


def _priority(value: Any, what: str) -> str:
    if value not in get_args(Priority):
        raise ValueError(f"priority must be 'high', 'normal' or 'low', not {value!r}")
    return str(value)


_CHECKS: dict[str, Callable[[Any, str], Any]] = {
    "wait": _flag,
    "n_cpu": parse_count,
    "n_gpu": parse_count,
    "gpu_memory": parse_size,
    "gpu_model": _text,
    "host": _text,
    "max_memory": parse_size,
    "priority": _priority,
    "start_timeout": parse_duration,
    "python": _path,
    "env": _env,
    "cwd": _path,
    "private_folder": _flag,
    "name": _text,
    "detached": _flag,
    "max_restarts": whole_number(0),
    "max_concurrency": whole_number(1),
}
_OTHER_NAMES = {
    "num_cpus": "n_cpu",
    "num_gpus": "n_gpu",
    "cpu_num": "n_cpu",
    "gpu_num": "n_gpu",
    "memory": "max_memory",
}


def check(given: Mapping[str, Any]) -> Checked:
    checked: Checked = {}
    for name, value in given.items():
        if name not in _CHECKS:
            nearest = _OTHER_NAMES.get(name) or next(iter(difflib.get_close_matches(name, _CHECKS, 1, 0.5)), None)
            advice = f"Did you mean {nearest!r}?" if nearest else f"The options are: {', '.join(_CHECKS)}"
            raise TypeError(f"unknown option {name!r}. {advice}")
        checked[name] = None if value is None else _CHECKS[name](value, name)
    Resources(gpu=checked.get("n_gpu") or 0)
    return checked


def merge(base: Checked, override: Checked) -> Checked:
    merged = {name: value for name, value in (base | override).items() if value is not None}
    if "gpu_model" in override and "gpu_model" in merged and not resources(merged).wants_gpu:
        raise ValueError("gpu_model needs n_gpu or gpu_memory, or the job gets no GPU")
    if merged.get("private_folder") and "cwd" in merged:
        raise ValueError("private_folder and cwd each say where the actor runs; give only one")
    return merged


def resources(options: Checked) -> Resources:
    gpu, gpu_memory = options.get("n_gpu", 0), options.get("gpu_memory", 0)
    return Resources(
        cpu=options.get("n_cpu", 0 if gpu or gpu_memory else UNIT),
        gpu=gpu,
        gpu_memory=gpu_memory,
        memory=options.get("max_memory", 0),
        gpu_model=options.get("gpu_model", "") if gpu or gpu_memory else "",
        host=options.get("host", ""),
        priority=options.get("priority", "normal"),
    )


class Blobs(NamedTuple):
    """Digests."""

    bundle: str | None
    code: str | None
    constructor: str | None


def job_spec(
    job: str,
    label: str,
    options: Checked,
    interface: Interface,
    blobs: Blobs,
    follows_client: bool,
    group: Group | None,
) -> JobSpec:
    return JobSpec(
        id=job,
        label=printable(label, 200),
        resources=resources(options),
        interface=interface,
        name=options.get("name"),
        detached=options.get("detached", False),
        group=group,
        start_timeout_s=options.get("start_timeout", 300.0),
        waits_if_unfit="start_timeout" in options,
        python=options.get("python", os.fsencode(sys.executable)),
        python_required="python" in options,
        python_version=host.PYTHON_VERSION,
        env=options.get("env", ()),
        cwd=options.get("cwd", b""),
        bundle=blobs.bundle,
        code=blobs.code,
        constructor=blobs.constructor,
        follows_client=follows_client,
    )
