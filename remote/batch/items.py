"""The items of `--array`, `--args_from` and `--each`."""

from __future__ import annotations

import glob
import os
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from remote.batch.command_spec import CommandItem
from remote.protocol import limits
from remote.resources import MIB
from remote.shipping.files import selection

Warn = Callable[[str], object]

_RANGE = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18})(?::([0-9]{1,18}))?)?")
_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:[^"\\]|\\.)*\"""")
_COMMENT = re.compile(r"(?:^|\s)#")
_LOOK_ALIKE = re.compile(r"(?<![^\s=])[\u2018\u201c\u201e]|(?<!\S)[\u2013\u2014\u2212]")
"""What a word processor or a web page puts in place of an opening quote or an option's dash."""
_NOT_UTF8 = re.compile("[\udc80-\udcff]")
_GROUP_FILES = 32
_GROUP_BYTES = MIB


class ItemGroup(NamedTuple):
    """Items whose jobs get the same files: `inputs`, besides those of `--files`."""

    items: Sequence[CommandItem | None]
    inputs: Mapping[str, Path] = {}


def array(text: str) -> list[CommandItem]:
    """Read `0-99`, `1,3,5-7` or `0-99:10`. A range whose start has leading zeros keeps that width."""
    if "%" in text:
        raise ValueError(f"{text!r}: a cap on how many run at once (%N) is not supported; fair share decides that")
    numbers: dict[str, None] = {}
    for part in text.split(","):
        match = _RANGE.fullmatch(part.strip())
        if not match:
            raise ValueError(f"{part!r} is not a number or a range. Write 0-99, 1,3,5-7 or, with a step, 0-99:10")
        first, last, step = match[1], match[2] or match[1], int(match[3] or 1)
        if int(last) < int(first) or not step:
            raise ValueError(f"the range {part!r} must rise, by a step of 1 or more")
        span = range(int(first), int(last) + 1, step)
        if len(numbers) + len(span) > limits.QUEUED_JOBS:
            raise ValueError(f"{text!r} is over the limit of {limits.QUEUED_JOBS} waiting jobs")
        numbers.update(dict.fromkeys(str(number).zfill(len(first)) for number in span))
    return list(map(CommandItem, numbers))


def argument_lines(lines: Iterable[str], source: str, warn: Warn) -> list[CommandItem]:
    """Make an item of each line that has arguments. Arguments are quoted as in a shell, but nothing is expanded."""
    items, first_not_utf8 = [], 0
    for number, line in enumerate(lines, 1):
        try:
            item = argument_line(line.rstrip("\n"))
        except ValueError as error:
            raise ValueError(f"{source}, line {number}: {error}") from None
        if item:
            items.append(CommandItem(as_written(item.text), arguments=tuple(map(as_written, item.arguments))))
            first_not_utf8 = first_not_utf8 or (number if _NOT_UTF8.search(item.text) else 0)
    if not items:
        raise ValueError(f"{source} has no line with arguments")
    if first_not_utf8:
        warn(f"{source}, line {first_not_utf8}, is not UTF-8. Its bytes are passed on as they are.")
    return items


def as_written(word: str) -> str:
    """Convert a word from a UTF-8 file so that the job gets the file's own bytes, whatever the submitter's locale."""
    return os.fsdecode(word.encode(errors="surrogateescape"))


def outside_quotes(line: str) -> str:
    """Return the line with letters in place of whatever is quoted or escaped."""
    return _QUOTED.sub(lambda quoted: "q" * len(quoted[0]), line)


def argument_line(line: str) -> CommandItem | None:
    if "\0" in line:
        raise ValueError("it has a NUL byte, which no argument can hold. Save the file as UTF-8")
    bare = outside_quotes(line)
    if comment := _COMMENT.search(bare):
        bare = bare[: comment.start()]
    bare = bare.rstrip()
    start = len(bare) - len(bare.lstrip())
    bare, text = bare[start:], line[start : len(bare)]
    if quote := re.search("['\"]", bare):
        raise ValueError(f"a quote is not closed: {text[quote.start() :][:40]}")
    if bare.endswith("\\"):
        raise ValueError("it ends with a backslash, but a job's arguments must be on one line")
    invisible = [char for char in _NOT_UTF8.sub("", bare) if not char.isprintable() and char != "\t"]
    if odd := invisible or _LOOK_ALIKE.findall(bare):
        raise ValueError(f"{odd[0]!a} is not a plain space, quote or dash. Retype it or, if it is meant, quote it")
    words = text.split() if text == bare else shlex.split(text)
    return CommandItem(words[0] if len(words) == 1 else text, arguments=tuple(words)) if words else None


def each_file(given: Iterable[str], shipped: Mapping[str, Path], warn: Warn) -> list[ItemGroup]:
    """Jobs with shipped files run in a private folder, so each item is then shipped too, and named as it is there."""
    paths = list(dict.fromkeys(path for text in given for path in _matches(text)))
    if shipped:
        return list(_groups(paths, shipped))
    if missing := [path for path in paths if not os.path.lexists(path)]:  # an earlier job may yet make them
        warn(f"{len(missing)} file(s) of --each do not exist now, first {missing[0]!r}.")
    return [ItemGroup([CommandItem(path, is_file=True) for path in paths])]


def _matches(text: str) -> list[str]:
    if os.path.lexists(text) or (text and glob.escape(text) == text):
        return [text]
    if matches := sorted(glob.glob(os.path.expanduser(text), recursive=True)):
        return matches
    raise ValueError(f"--each: nothing matches {text!r} in {Path.cwd()}")


def _groups(paths: list[str], shipped: Mapping[str, Path]) -> Iterator[ItemGroup]:
    """Divide the items into groups that each get one bundle.

    With one bundle for all, every job would unpack every input. With one for each, `shipped` would be sent again and
    again. So a group is closed once its inputs are about as large as `shipped`, which at most doubles either cost.
    """
    here, common = Path.cwd(), selection.packed_sizes(shipped).total()
    most_files = max(len(shipped), _GROUP_FILES)
    most_bytes = min(max(common, _GROUP_BYTES), limits.BUNDLE_BYTES - common)
    taken, size = dict(shipped), 0
    items: list[CommandItem] = []
    inputs: dict[str, Path] = {}
    for path in paths:
        found = Path(os.path.abspath(path))
        files = selection.named_files([found], here, "--each")
        for name, file in files.items():
            if taken.setdefault(name, file) != file:
                raise ValueError(f"--each: {taken[name]} and {file} would both be shipped as {name}")
        own = {name: file for name, file in files.items() if name not in shipped}
        more = selection.packed_sizes(own).total()
        if more > most_bytes:
            selection.check_size(selection.packed_sizes({**shipped, **own}))
        crowded = len(inputs) >= most_files and size >= common - _GROUP_BYTES
        if own and items and (crowded or size + more > most_bytes):
            yield ItemGroup(items, inputs)
            items, inputs, size = [], {}, 0
        name = str(found.relative_to(here)) if found.is_relative_to(here) else found.name
        items.append(CommandItem(name, is_file=True))
        inputs |= own
        size += more
    yield ItemGroup(items, inputs)
