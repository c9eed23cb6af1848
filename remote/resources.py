"""Amounts of resources and of time: how users write them, and the integers that the cluster counts in."""

import math
import numbers
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec

UNIT = 10_000
"""One CPU, GPU or custom resource. The cluster counts fractions in whole parts of this number, so sums are exact."""

MIB = 1 << 20
GIB = 1 << 30

Amount = Annotated[int, msgspec.Meta(ge=0, le=1 << 62)]
Priority = Literal["normal", "high", "low"]

_MOST_CUSTOM = 32
_CUSTOM_NAME = r"\A[A-Za-z0-9][A-Za-z0-9_.:/-]{0,63}\Z"
_CustomName = Annotated[str, msgspec.Meta(pattern=_CUSTOM_NAME)]
_CustomAmount = Annotated[int, msgspec.Meta(ge=1, le=1 << 48)]
Custom = Annotated[tuple[tuple[_CustomName, _CustomAmount], ...], msgspec.Meta(max_length=_MOST_CUSTOM)]
"""Resources that users name themselves, such as licences: each name with its parts of `UNIT`, sorted by name."""
_BUILT_IN = ("cpu", "cpus", "gpu", "gpus", "memory")

_SIZE = re.compile(r"(\d+(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(i?b?)|(b))?", re.IGNORECASE)
_DURATION_PART = re.compile(r"(\d+(?:\.\d*)?|\.\d+)\s*(ms|s|min|m|h|d)\s*", re.IGNORECASE)
_CLOCK = re.compile(r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)")
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}


class Resources(msgspec.Struct, frozen=True, omit_defaults=True):
    """What one job asks for. `cpu` and `gpu` are in parts of `UNIT`; memory is in bytes."""

    cpu: Amount = 0
    gpu: Amount = 0
    gpu_memory: Amount = 0
    memory: Amount = 0
    gpu_model: str = ""
    host: str = ""
    container: bool = False
    priority: Priority = "normal"
    has_peers: bool = False
    """Whether the job is one of several ranks. The master sets this field in a group's request."""
    custom: Custom = ()

    def __post_init__(self) -> None:
        if self.gpu > UNIT and self.gpu % UNIT:
            raise ValueError(f"n_gpu must be a whole number or a fraction of one GPU, not {self.gpu / UNIT:g}")
        if self.custom and len(dict(self.custom)) < len(self.custom):
            raise ValueError("a custom resource is named twice")

    @property
    def wants_gpu(self) -> bool:
        return bool(self.gpu or self.gpu_memory)

    def __str__(self) -> str:
        parts = [
            self.cpu and format_count(self.cpu, "CPU"),
            self.gpu and format_count(self.gpu, "GPU"),
            self.gpu_memory and f"{format_size(self.gpu_memory)} of GPU memory",
            self.memory and f"{format_size(self.memory)} of memory",
            *(format_custom(name, amount) for name, amount in self.custom),
            self.gpu_model and f"GPU model {self.gpu_model!r}",
            self.host and f"host {self.host!r}",
            self.container and "a container engine",
        ]
        return ", ".join(part for part in parts if part) or "a job slot"


def parse_count(value: Any, what: str) -> int:
    """Read a number of CPUs or GPUs as parts of `UNIT`, rounded down so that three thirds fit in one."""
    number = _number(value, what)
    if number > 1e9:
        raise ValueError(f"{what} is too large: {value!r}")
    return max(math.floor(number * UNIT + 1e-6), 1) if number else 0


def parse_custom(value: Any, what: str) -> Custom:
    """Read a mapping such as `{"licence": 1}`. A name whose amount is zero is left out."""
    if not isinstance(value, Mapping):
        raise TypeError(f"{what} must map names to amounts, as in {{'licence': 1}}, not {value!r}")
    if len(value) > _MOST_CUSTOM:
        raise ValueError(f"{what} can have at most {_MOST_CUSTOM} names")
    amounts = {}
    for name, amount in value.items():
        if not (isinstance(name, str) and re.match(_CUSTOM_NAME, name)):
            rule = "a letter or digit, and then up to 63 letters, digits or any of _ . : / -"
            raise ValueError(f"a name in {what} must be {rule}, not {name!r}")
        if name.lower() in _BUILT_IN:
            raise ValueError(f"{what} cannot name {name!r}: CPUs, GPUs and memory have options of their own")
        amounts[name] = parse_count(amount, f"the amount of {name!r} in {what}")
    return tuple(sorted((name, amount) for name, amount in amounts.items() if amount))


def parse_size(value: Any, what: str) -> int:
    """Read a number of MiB, or text such as "8GiB", as bytes. "8G" is binary, as in Slurm; "8GB" is decimal."""
    if not isinstance(value, str):
        size = _number(value, what) * MIB
    elif match := _SIZE.fullmatch(value.strip()):
        number, prefix, suffix, plain_bytes = match.groups()
        if prefix:
            size = float(number) * (1000 if suffix.lower() == "b" else 1024) ** ("kmgt".index(prefix.lower()) + 1)
        else:
            size = float(number) * (1 if plain_bytes else MIB)
    else:
        raise ValueError(f"{what} must be a number of MiB or a size such as '8GiB', not {value!r}")
    if not 1 <= size <= 1 << 62:
        raise ValueError(f"{what} must be a finite size above zero, not {value!r}")
    return int(size)


def parse_duration(value: Any, what: str) -> float:
    """Read seconds, or text such as "90m", "1h30m", "2:00:00" or "1-12:00:00", as seconds."""
    if not isinstance(value, str):
        return _number(value, what)
    text = value.strip()
    if match := _CLOCK.fullmatch(text):
        days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
        return float(((days * 24 + hours) * 60 + minutes) * 60 + seconds)
    if text and not _DURATION_PART.sub("", text):
        return sum(float(number) * _SECONDS[unit.lower()] for number, unit in _DURATION_PART.findall(text))
    try:
        return _number(float(text), what)
    except ValueError:
        raise ValueError(f"{what} must be seconds or a duration such as '90m' or '2:00:00', not {value!r}") from None


def _number(value: Any, what: str) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{what} must be a number, not {value!r}")
    if not float(value) >= 0:
        raise ValueError(f"{what} must be zero or more, not {value!r}")
    return float(value)


def as_number(parts: int) -> float:
    """Convert parts of `UNIT` to the number that a user would write: 2 rather than 2.0."""
    return parts // UNIT if parts % UNIT == 0 else parts / UNIT


def format_count(parts: int, noun: str) -> str:
    return f"{as_number(parts)} {noun}{'' if 0 < parts <= UNIT else 's'}"


def format_custom(name: str, parts: int) -> str:
    return f"{as_number(parts)} of {name!r}"


def format_size(size: float) -> str:
    for name, scale in (("TiB", 1 << 40), ("GiB", GIB), ("MiB", MIB), ("KiB", 1024)):
        if size >= scale:
            return f"{round(size / scale, 1):g} {name}"
    return f"{size:.0f} B"


def format_duration(seconds: float) -> str:
    for name, scale in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * scale:
            return f"{seconds / scale:.0f} {name}"
    return f"{round(seconds, 1):g} s"
