"""Check the options of `remote_class`, and convert them to the units that the cluster counts in."""

import difflib
import functools
import numbers
import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, NamedTuple, TypedDict, get_args

from remote.protocol import limits
from remote.protocol.records import IfExists
from remote.resources import UNIT, Priority, Resources, parse_count, parse_custom, parse_duration, parse_size
from remote.shipping import imports

Checked = dict[str, Any]
"""Options that have been checked and converted. None stands for the default."""

START_TIMEOUT_S = 300.0
"""The default of `start_timeout`."""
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


def whole_number(value: Any, what: str, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{what} must be a whole number, not {value!r}")
    if not least <= int(value) <= 1 << 62:
        raise ValueError(f"{what} must be {least} or more, not {value!r}")
    return int(value)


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


class DeferredError(NamedTuple):
    """Stands for `packages` that could not be checked in an actor. Making an actor with them raises the error."""

    text: str


def _packages(value: Any, what: str) -> tuple[str, ...] | DeferredError:
    from remote.options import requirements  # Its parser is slow to import, and most programs have no use for it.

    try:
        return requirements.check(value, what)
    except ValueError as error:
        if imports.provider is None:
            raise
        # An actor runs the decorator again when it imports its class, perhaps far from the requirements file.
        return DeferredError(str(error))


def _priority(value: Any, what: str) -> str:
    if value not in get_args(Priority):
        raise ValueError(f"priority must be 'high', 'normal' or 'low', not {value!r}")
    return str(value)


def _if_exists(value: Any, what: str) -> str:
    if value not in get_args(IfExists):
        raise ValueError(f"if_exists must be 'error', 'get' or 'replace', not {value!r}")
    return str(value)


class Options(TypedDict, total=False):
    """What `remote_class` takes, each with the function that checks it. docs/reference.md explains them."""

    wait: Annotated[bool, _flag]
    n_cpu: Annotated[float | None, parse_count]
    n_gpu: Annotated[float, parse_count]
    gpu_memory: Annotated[float | str | None, parse_size]
    gpu_model: Annotated[str | None, _text]
    host: Annotated[str | None, _text]
    max_memory: Annotated[float | str | None, parse_size]
    resources: Annotated[Mapping[str, float] | None, parse_custom]
    priority: Annotated[Priority, _priority]
    start_timeout: Annotated[float | str, parse_duration]
    python: Annotated[str | os.PathLike[str] | None, _path]
    packages: Annotated[Sequence[str | os.PathLike[str]] | os.PathLike[str] | None, _packages]
    env: Annotated[Mapping[str, str] | None, _env]
    cwd: Annotated[str | os.PathLike[str] | None, _path]
    private_folder: Annotated[bool, _flag]
    name: Annotated[str | None, _text]
    if_exists: Annotated[IfExists, _if_exists]
    detached: Annotated[bool, _flag]
    max_restarts: Annotated[int, functools.partial(whole_number, least=0)]
    max_concurrency: Annotated[int, whole_number]


_CHECKS = {name: annotation.__metadata__[0] for name, annotation in Options.__annotations__.items()}
_OTHER_NAMES = {
    "num_cpus": "n_cpu",
    "num_gpus": "n_gpu",
    "cpu_num": "n_cpu",
    "gpu_num": "n_gpu",
    "memory": "max_memory",
    "get_if_exists": "if_exists",
}


def check(given: Mapping[str, Any]) -> Checked:
    checked: Checked = {}
    for name, value in given.items():
        if name not in _CHECKS:
            nearest = _OTHER_NAMES.get(name) or next(iter(difflib.get_close_matches(name, _CHECKS, 1, 0.5)), None)
            advice = f"Did you mean {nearest!r}?" if nearest else f"The options are: {', '.join(_CHECKS)}"
            raise TypeError(f"unknown option {name!r}. {advice}")
        checked[name] = None if value is None else _CHECKS[name](value, name)
    Resources(gpu=checked.get("n_gpu") or 0)  # raises for an amount that cannot be booked, such as 1.5 GPUs
    return checked


def merge(base: Checked, override: Checked) -> Checked:
    merged = {name: value for name, value in (base | override).items() if value is not None}
    if "gpu_model" in override and "gpu_model" in merged and not resources(merged).wants_gpu:
        raise ValueError("gpu_model needs n_gpu or gpu_memory, or the job gets no GPU")
    if override.get("if_exists") in ("get", "replace") and "name" not in merged:
        raise ValueError("if_exists says what to do when an actor's name is taken, so it needs the option name")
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
        custom=options.get("resources", ()),
    )
