"""Copying the client's loggers, with their levels, handlers and formats, to a new actor."""

from __future__ import annotations

import fcntl
import functools
import logging
import os
import re
import sys
from collections.abc import Callable
from typing import Any

from remote.shipping import imports, project

_USUAL_NAMES = dict(zip(range(0, 60, 10), ("NOTSET", "DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"), strict=True))
_STDOUT, _STDERR = "<stdout>", "<stderr>"


def _target(handler: logging.Handler) -> str | None:
    """Return a handler's file or standard stream, or None if it sends its records where an actor cannot."""
    if isinstance(handler, logging.FileHandler):
        return None if handler.baseFilename == os.devnull else project.mapping.home(handler.baseFilename)
    if isinstance(handler, logging.StreamHandler):
        streams = {id(sys.stdout): _STDOUT, id(sys.__stdout__): _STDOUT, id(sys.stderr): _STDERR}
        return (streams | {id(sys.__stderr__): _STDERR}).get(id(handler.stream))
    return _STDERR if hasattr(handler, "console") else None  # Rich's handler has a console.


def _format_of(formatter: Any) -> tuple[str | None, str | None, str]:
    """Reduce a library's formatter to its format, without colours, since an actor has no terminal."""
    style = getattr(formatter, "_style", None)
    symbol = {logging.StrFormatStyle: "{", logging.StringTemplateStyle: "$"}.get(type(style), "%")  # type: ignore[arg-type]
    text = getattr(style, "_fmt", None)
    colours = r"%\((\w*log_color|reset|bold\w*|black|red|green|yellow|blue|purple|cyan|white)\)s"
    return text and re.sub(colours, "", text), getattr(formatter, "datefmt", None), symbol


def _write_at_end(handler: logging.Handler) -> None:
    """Make a handler of mode "w" append. It would otherwise write over the lines that actors add to its file."""
    if isinstance(handler, logging.FileHandler) and handler.mode.startswith("w") and not vars(handler).get("_closed"):
        stream = handler.stream = handler.stream or handler._open()
        if not stream.closed:
            fcntl.fcntl(stream, fcntl.F_SETFL, fcntl.fcntl(stream, fcntl.F_GETFL) | os.O_APPEND)


def logging_setup(can_send: Callable[[Any], bool]) -> dict[str, Any]:
    """Describe the loggers in plain values, plus those of the program's own formatters and filters that can be sent."""

    def own(thing: Any) -> Any:
        module = getattr(thing, "__module__", None)
        return thing if (module == "__main__" or module in imports.running) and can_send(thing) else None

    def filters(owner: logging.Filterer) -> list[Any]:
        return list(filter(own, owner.filters))

    named = [logger for logger in logging.root.manager.loggerDict.copy().values() if isinstance(logger, logging.Logger)]
    loggers = {}
    for logger in (logging.root, *named):
        handlers = [
            (target, handler.level, own(handler.formatter) or _format_of(handler.formatter), filters(handler))
            for handler in logger.handlers
            if (target := _target(handler))
        ]
        for handler in logger.handlers:
            _write_at_end(handler)
        is_set_up = handlers or logger.level or logger.disabled or not logger.propagate or filters(logger)
        if is_set_up or logger is logging.root:
            name = "" if logger is logging.root else logger.name
            loggers[name] = logger.level, logger.propagate, logger.disabled, handlers, filters(logger)
    return {
        "loggers": loggers,
        "record_factory": own(logging.getLogRecordFactory()),
        "disable": logging.root.manager.disable,
        "level_names": {level: name for level, name in logging._levelToName.items() if _USUAL_NAMES.get(level) != name},
        "captures_warnings": logging._warnings_showwarning is not None,  # type: ignore[attr-defined]
    }


def _is_not_doubled(logger: logging.Logger, handler: logging.Handler, _record: logging.LogRecord) -> bool:
    """Silence a handler that came from the client once an import in the actor has added one with the same target."""
    others = (other for other in logger.handlers if not hasattr(other, "from_client"))
    return _target(handler) not in map(_target, others)


class _FileHandler(logging.FileHandler):
    def _open(self) -> Any:
        """Create the folder first, since a far worker may lack that of a log that lies outside the project."""
        os.makedirs(os.path.dirname(self.baseFilename), exist_ok=True)
        return super()._open()


def apply_logging(setup: dict[str, Any]) -> None:
    if setup["record_factory"]:
        logging.setLogRecordFactory(setup["record_factory"])
    if setup["disable"]:
        logging.disable(setup["disable"])
    if setup["captures_warnings"]:
        logging.captureWarnings(True)
    for level, name in setup["level_names"].items():
        logging.addLevelName(level, name)
    for name, (level, propagate, disabled, handlers, filters) in setup["loggers"].items():
        logger = logging.getLogger(name)
        logger.propagate, logger.disabled = propagate, disabled
        logger.filters += filters
        if level != logger.level:
            logger.setLevel(level)
        if name and level:  # A library may set its own level as it is imported.
            imports.when_imported(name.partition(".")[0], functools.partial(_set_level, logger, level))
        for target, least, formatter, handler_filters in handlers:
            stream = {_STDOUT: sys.stdout, _STDERR: sys.stderr}.get(target)
            handler: Any = logging.StreamHandler(stream) if stream else _FileHandler(target, "a", "utf-8", delay=True)
            handler.from_client = True
            handler.setLevel(least)
            handler.setFormatter(logging.Formatter(*formatter) if type(formatter) is tuple else formatter)
            handler.filters += [functools.partial(_is_not_doubled, logger, handler), *handler_filters]
            logger.addHandler(handler)


def _set_level(logger: logging.Logger, level: int, _: object) -> None:
    logger.setLevel(level)
