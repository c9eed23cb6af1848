"""Pickles an error that an actor raised, for its caller. The text always arrives, and the exception if it can."""

from __future__ import annotations

import linecache
import re
import traceback
from types import TracebackType
from typing import Any

from remote import exceptions
from remote.calls.pickling import values
from remote.exceptions import RemoteError, slot_values

_BARE_FRAME = re.compile(r'^  File "(.+)", line (\d+), in .+\n(?!    )', re.MULTILINE)


def summary(error: BaseException) -> str:
    """Return the type's name and the message, even if `__str__` is broken."""
    try:
        text = str(error)
    except BaseException:
        text = "<the message cannot be printed>"
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def dump(kind: type[RemoteError], headline: str, error: BaseException) -> bytes:
    """Pickle an error with its traceback. The traceback has the whole message, so `headline` needs only one line."""
    # If reading the notes raises, fail here, rather than in the code that prints the error in the caller.
    getattr(error, "__notes__", None)
    trace = "".join(traceback.format_exception(type(error), error, _users_frames(error))).rstrip()
    if trace.startswith("Traceback"):
        text = f"{headline}\n\nRemote t{trace[1:]}"
    else:  # The trace opens with a group or with a cause that was never raised, or has none of the user's frames.
        text = f"{headline}\n\nRemote traceback:\n{trace}" if "\n" in trace else headline
    attributes = {name: _try_dump(value) for name, value in {**slot_values(error), **vars(error)}.items()}
    args = [_try_dump(arg) or _try_dump(object.__repr__(arg)) for arg in error.args]
    parts = _try_dump(type(error)), args, attributes
    return values.dump_whole((kind.__name__, text, _try_dump(error), parts))


def dump_text(kind: type[RemoteError], headline: str, error: BaseException) -> bytes:
    """Pickle only the text of an error on which `dump` fails. This runs none of the error's own code."""
    lines = (
        f'  File "{frame.f_code.co_filename}", line {line}, in {frame.f_code.co_name}\n'
        for frame, line in traceback.walk_tb(_users_frames(error))
    )
    text = f"{headline}\n\nRemote traceback (most recent call last):\n{''.join(lines)}{type(error).__name__}"
    return values.dump_whole((kind.__name__, text, None, (None, [], {})))


def _users_frames(error: BaseException) -> TracebackType | None:
    frames: TracebackType | None = vars(BaseException)["__traceback__"].__get__(error)
    while frames and str(frames.tb_frame.f_globals.get("__name__")).startswith("remote.job."):
        frames = frames.tb_next
    return frames


def load(body: bytes) -> RemoteError:
    kind, text, whole, parts = values.load(body)
    error_class: type[RemoteError] = getattr(exceptions, kind)
    return error_class.caused_by(_BARE_FRAME.sub(_with_source, text), _load_cause(whole, *parts))


def _with_source(frame: re.Match[str]) -> str:
    """Add a frame's source line, since only the caller has the source of the main script or of a notebook's cell."""
    source = linecache.getline(frame[1], int(frame[2])).strip()
    return f"{frame[0]}    {source}\n" if source else frame[0]


def _try_dump(value: Any) -> bytes | None:
    try:
        return values.dump_whole(value)
    except Exception:
        return None


def _load_cause(whole: bytes | None, kind: bytes, args: list[bytes], attributes: dict[str, bytes | None]) -> Any:
    """Rebuild the exception. Pickle passes `args` to the constructor, which can fail or garble them, so use parts."""
    try:
        cause = values.load(whole or b"")
    except Exception:
        cause = None
    if isinstance(cause, RemoteError):
        return cause
    try:
        arguments = tuple(map(values.load, args))
        if cause is None:
            cls = values.load(kind)
            cause = next(base for base in cls.__mro__ if base.__module__ == "builtins").__new__(cls, *arguments)
            for name, value in attributes.items():
                if value is not None:
                    setattr(cause, name, values.load(value))
        cause.args = arguments
    except Exception:  # A partly rebuilt exception is better than none.
        pass
    return cause if isinstance(cause, BaseException) else None
