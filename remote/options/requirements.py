"""Checks the `packages` option, and reads requirements files.

Each requirement is parsed and written anew, so nothing that reaches uv can be one of its flags.
"""

from __future__ import annotations

import codecs
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from remote.protocol import limits
from remote.resources import format_size

_FILE_SUFFIXES = (".txt", ".in", ".lock")
_ARCHIVE_SUFFIXES = (".whl", ".tar.gz", ".zip")
_URL = re.compile(r"(git\+)?(https?|ssh|file)://\S+")
_HASH = re.compile(r"\s+--hash[= ]\s*(sha(?:256|384|512):[0-9a-fA-F]+)(?=\s|$)")
_INCLUDE = re.compile(r"(?:-r\s*|--requirement[=\s]\s*)(.+)")
_COMMENT = re.compile(r"(^|\s)#.*")
_INDEX_VARIABLES = {
    "-i": "UV_INDEX_URL",
    "--index-url": "UV_INDEX_URL",
    "--extra-index-url": "UV_EXTRA_INDEX_URL",
    "-f": "UV_FIND_LINKS",
    "--find-links": "UV_FIND_LINKS",
}
_LOCAL_ADVICE = "Your own code is shipped without being installed. Name a wheel as 'NAME @ file:///PATH.whl'"


def check(value: Any, what: str) -> tuple[str, ...]:
    """Return the requirements in one spelling and order, so that equal sets share an environment."""
    if isinstance(value, str | os.PathLike):
        if isinstance(value, str) and not _names_file(value) and not os.path.isfile(value):
            raise ValueError(f"{what} must be a list or a requirements file. For one package, write [{value!r}]")
        value = [Path(value)]
    if not isinstance(value, list | tuple | set | frozenset):
        raise TypeError(f"{what} must be a list of requirements or the path of a requirements file, not {value!r}")
    found: set[str] = set()
    for item in value:
        if not isinstance(item, str | os.PathLike):
            raise TypeError(f"{what} must hold text such as 'timm==1.0.9', not {item!r}")
        if isinstance(item, os.PathLike) or _names_file(item):
            found.update(_read(Path(item).expanduser(), what, ()))
        else:
            found.add(_requirement(item.strip(), what))
    if len(found) > limits.PACKAGES or sum(map(len, found)) > limits.PACKAGES_BYTES:
        size = format_size(limits.PACKAGES_BYTES)
        raise ValueError(f"{what} is over the limit of {limits.PACKAGES} requirements or {size}")
    return tuple(sorted(found))


def _names_file(text: str) -> bool:
    return text.endswith(_FILE_SUFFIXES) and not text.startswith("-") and "://" not in text


def _read(path: Path, where: str, including: tuple[Path, ...]) -> Iterator[str]:
    if path.resolve() in including:
        raise ValueError(f"{where}: {path} includes itself")
    if path.suffix in (".toml", ".yml", ".yaml", *_ARCHIVE_SUFFIXES):
        raise ValueError(f"{where}: {path} is not a requirements file, which has one requirement on each line")
    try:
        text = _decode(path.read_bytes())
    except OSError as error:
        raise ValueError(f"{where}: the requirements file {path} cannot be read: {error.strerror}") from None
    for number, line in _logical_lines(text):
        here = f"{path}, line {number}"
        if included := _INCLUDE.fullmatch(line):
            yield from _read(path.parent / included[1].strip("\"'"), here, (*including, path.resolve()))
        else:
            yield _requirement(line, here)


def _decode(data: bytes) -> str:
    """PowerShell writes UTF-16, and Notepad a byte order mark. Other encodings differ only in their comments."""
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if is_utf16 else "utf-8-sig", "replace")


def _logical_lines(text: str) -> Iterator[tuple[int, str]]:
    """Drop comments and join continued lines. Each line comes with the number of its first part."""
    first, joined = 0, ""
    for number, part in enumerate([*re.split(r"\r\n|\r|\n", text), ""], 1):
        first = first if joined else number
        joined += _COMMENT.sub("", part).rstrip()
        if joined.endswith("\\"):
            joined = joined[:-1]
        else:
            if joined.strip():
                yield first, joined.strip()
            joined = ""


def _requirement(line: str, where: str) -> str:
    hashes = sorted(set(_HASH.findall(line)))
    text = _HASH.sub("", line).replace("\t", " ").replace("\N{NO-BREAK SPACE}", " ")
    if text.startswith("-"):
        raise ValueError(f"{where}: {_why_no_flag(text)}")
    _check_no_password(text, where)
    if not (text.isascii() and text.isprintable()) or "$" in text or "\\" in text:
        raise ValueError(f"{where}: {text!r} is not a requirement, which is plain ASCII and has no variables")
    if _URL.fullmatch(text):
        _check_url(text, where)
    else:
        text = _parse(text, where)
    return text + "".join(f" --hash={each}" for each in hashes)


def _parse(text: str, where: str) -> str:
    if text.startswith((".", "/", "~")) or (text.endswith(_ARCHIVE_SUFFIXES) and "@" not in text):
        raise ValueError(f"{where}: {text!r} is a path on this machine. {_LOCAL_ADVICE}")
    try:
        requirement = Requirement(text)
    except InvalidRequirement as error:
        why = str(error).partition("\n")[0]
        raise ValueError(f"{where}: {text!r} is not a requirement such as 'timm==1.0.9': {why}") from None
    if requirement.url:
        _check_url(requirement.url, where)
    requirement.name = canonicalize_name(requirement.name)
    return str(requirement)


def _check_no_password(text: str, where: str) -> None:
    if re.search(r"https?://[^/\s]*@|://[^/\s]*:[^/\s]*@", text):
        raise ValueError(
            f"{where}: a URL must not hold a password or token, since the master stores it. "
            "Put that in the ~/.netrc of the workers"
        )


def _check_url(url: str, where: str) -> None:
    if not _URL.fullmatch(url):
        raise ValueError(f"{where}: {url!r} is not an https, git or file URL")
    # A folder's contents change, and the cache would go on serving the old ones.
    if url.startswith("file:") and not urlsplit(url).path.endswith(_ARCHIVE_SUFFIXES):
        raise ValueError(f"{where}: {url!r} is a folder. Give the package's version, or a wheel")


def _why_no_flag(text: str) -> str:
    flag = re.split(r"[=\s]", text)[0] if text.startswith("--") else text[:2]
    if flag in _INDEX_VARIABLES:
        return f"{flag} is a flag, not a requirement. Set {_INDEX_VARIABLES[flag]} in the job's env instead"
    if flag in ("-e", "--editable"):
        return f"an editable package cannot be installed on a worker. {_LOCAL_ADVICE}"
    return f"{flag} is a flag, not a requirement"
