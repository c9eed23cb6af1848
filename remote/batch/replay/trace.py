"""A trace in the column layout of the TGS experiments, and the jobs that its rows stand for."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from remote.batch.items import Warn
from remote.batch.replay import csv_file
from remote.batch.replay.csv_file import Numbers, Row, key_of
from remote.resources import parse_duration

_REQUIRED = ("submit_time", "gpu_requests", "priority")
_OPTIONAL = ("model_name", "batch_size", "iterations", "thread_percentage")
_PRIORITIES = ("high", "low", "normal", "Ex", "Co-ex", "mps", "mig-high", "mig-low")
_HALF_A_GPU = ("Co-ex", "mig-high", "mig-low")
_LATEST_S = 366 * 86_400
"""A later `submit_time` is probably a Unix time, and would be waited for in vain."""
_MOST_GPUS = 10_000


class TraceJob(NamedTuple):
    row: Row
    """The row's numbers and priority are normalised, however the file spelled them."""
    submit_s: float
    priority: str
    n_gpu: float
    env: dict[str, str]
    iterations: int | None
    batch_size: int | None

    @property
    def title(self) -> str:
        return self.row.cells.get("model_name") or f"line {self.row.line}"


class Trace(NamedTuple):
    columns: list[str]
    jobs: list[TraceJob]
    """The jobs, in the order of submission."""


def read(path: Path, warn: Warn) -> Trace:
    table = csv_file.read(path, _REQUIRED, _OPTIONAL)
    if not table.rows:
        raise ValueError(f"{path} has no job below its header")
    numbers = Numbers((row.cells.get(column, "") for row in table.rows for column in _NUMERIC), table.delimiter)
    jobs = [_job(row, numbers) for row in table.rows]
    mig = next((job.row for job in jobs if job.row.cells["priority"].startswith("mig")), None)
    if mig:
        warn(f"{path}, line {mig.line}: no GPU is split by MIG. A mig-high or mig-low job books half of one instead.")
    return Trace(table.columns, sorted(jobs, key=lambda job: job.submit_s))


def _job(row: Row, numbers: Numbers) -> TraceJob:
    values: dict[str, float] = {}
    for column, parse in _NUMERIC.items():
        try:
            if text := row.cells.get(column):
                values[column] = parse(text, numbers)
            elif column in _REQUIRED:
                raise ValueError("it is empty, and must be a number")
        except ValueError as error:
            raise row.error(column, str(error)) from None
    word = _priority(row)
    row = row._replace(cells=row.cells | {name: f"{value:.15g}" for name, value in values.items()} | {"priority": word})
    return TraceJob(
        row,
        submit_s=values["submit_time"],
        priority=word if word in ("high", "low") else "normal",
        n_gpu=_gpus(row, values),
        env={"CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": row.cells["thread_percentage"]} if word == "mps" else {},
        iterations=int(values["iterations"]) if "iterations" in values else None,
        batch_size=int(values["batch_size"]) if "batch_size" in values else None,
    )


def _priority(row: Row) -> str:
    text = row.cells["priority"]
    for word in _PRIORITIES:
        if key_of(word) == key_of(text):
            return word
    raise row.error("priority", f"{text!r} is not one of {', '.join(_PRIORITIES)}")


def _gpus(row: Row, values: dict[str, float]) -> float:
    word, gpus = row.cells["priority"], int(values["gpu_requests"])
    if gpus > _MOST_GPUS:
        raise row.error("gpu_requests", f"no machine has {gpus} GPUs")
    if word not in (*_HALF_A_GPU, "mps"):
        return gpus
    if gpus != 1:
        raise row.error("gpu_requests", f"it must be 1, not {gpus}, since {word} means a part of one GPU")
    if word != "mps":
        return 0.5
    if not 1 <= values.get("thread_percentage", 0) <= 100:
        given = row.cells.get("thread_percentage", "")
        raise row.error("thread_percentage", f"mps needs a share of the GPU from 1 to 100, not {given!r}")
    return values["thread_percentage"] / 100


def _seconds(text: str, numbers: Numbers) -> float:
    number = numbers.read(text)
    seconds = parse_duration(text if number is None else number, "it")
    if seconds > _LATEST_S:
        raise ValueError(f"{text!r} is over a year. It must count the seconds from the replay's start")
    return seconds


def _count(text: str, numbers: Numbers) -> float:
    number = numbers.read(text, whole=True)
    if number is None or not number.is_integer() or not 0 <= number < 1e15:
        raise ValueError(f"it must be a whole number, zero or more, not {text!r}")
    return number


def _percentage(text: str, numbers: Numbers) -> float:
    return _count(re.sub(r"\s*%\Z", "", text), numbers)


_NUMERIC: dict[str, Callable[[str, Numbers], float]] = {
    "submit_time": _seconds,
    "batch_size": _count,
    "iterations": _count,
    "gpu_requests": _count,
    "thread_percentage": _percentage,
}
