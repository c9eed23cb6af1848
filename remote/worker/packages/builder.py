"""The builder: a process that finds an environment in the cache, or builds it with uv. Run with `python -m`.

It reads a `BuildRequest` from its stdin, prints its progress, and answers with `Built`.
"""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import unquote, urlsplit

import msgspec

from remote.exceptions import ClusterError
from remote.files.job_outputs import remove_tree
from remote.job_protocol import messages as job_messages
from remote.protocol import limits
from remote.protocol.records import printable
from remote.resources import format_duration, parse_size
from remote.system import host
from remote.worker.packages import cache, interpreter
from remote.worker.packages.request import BuildRequest

_LAYOUT = 1
"""Raise this when `layering.py` or `startup.py` changes what is in an environment, so that none is reused."""
_LIMIT_VARIABLE = "XPARL_PACKAGE_CACHE"
_INDEX_VARIABLE = re.compile(r"UV_.*(INDEX|FIND_LINKS|CONSTRAINT|OVERRIDE|EXCLUDE|PRERELEASE|RESOLUTION|TORCH).*")
"""These of uv's variables decide what is installed."""
_INTERPRETER_VARIABLES = ("UV_PYTHON", "UV_SYSTEM_PYTHON", "UV_MANAGED_PYTHON", "UV_VENV_SEED", "PYTHONPATH")
_MESSAGE_CHARACTERS = 800


def main(worker: socket.socket, cache_folder: Path) -> None:
    request = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=BuildRequest)
    threading.Thread(target=_end_with_worker, args=(worker,), daemon=True).start()
    try:
        environment, lock = _prepare(request, cache_folder)
    except (ClusterError, OSError, ValueError) as error:
        job_messages.send(worker, job_messages.Built(error=printable(str(error))))
    else:
        job_messages.send(worker, job_messages.Built(os.fsencode(environment)), [lock])


def _end_with_worker(worker: socket.socket) -> None:
    job_messages.receive(worker)
    os.killpg(0, signal.SIGKILL)


def _prepare(request: BuildRequest, cache_folder: Path) -> tuple[Path, int]:
    """Return the environment, and the lock that keeps it in the cache."""
    given_limit = os.environ.get(_LIMIT_VARIABLE)
    limit = parse_size(given_limit, _LIMIT_VARIABLE) if given_limit else limits.PACKAGE_CACHE_BYTES
    base = interpreter.find(request)
    jobs_index = _index_variables({os.fsdecode(name): os.fsdecode(value) for name, value in request.variables})
    index = _index_variables(os.environ) | jobs_index
    identity = _LAYOUT, request.requirements, _local_files(request), sorted(index.items()), base, base.installed()
    entry = cache.CacheEntry(cache_folder, hashlib.sha256(ascii(identity).encode()).hexdigest()[:24])
    lock = entry.hold()
    if entry.is_ready():
        entry.note_use()
    else:
        with entry.locked_for_building(lambda: _say("waiting for another job to install the same packages")) as held:
            if not entry.is_ready():
                cache.trim(cache_folder, limit)  # What a killed build has left may fill the disk.
                _build(request.requirements, base, entry, jobs_index, held)
            entry.note_use()
    cache.trim(cache_folder, limit)
    return entry.environment, lock


def _index_variables(variables: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in variables.items() if _INDEX_VARIABLE.fullmatch(name)}


def _local_files(request: BuildRequest) -> list[tuple[int, int]]:
    """Describe the wheels that are named by their paths, so that one that is built again is installed again."""
    urls = re.findall(r"file://\S+", "\n".join(request.requirements))
    paths = [unquote(urlsplit(url).path) for url in urls]
    return [(status.st_size, status.st_mtime_ns) for status in map(os.stat, filter(os.path.exists, paths))]


def _build(
    requirements: tuple[str, ...],
    base: interpreter.Interpreter,
    entry: cache.CacheEntry,
    jobs_index: dict[str, str],
    build_lock: int,
) -> None:
    from remote.worker.packages.layering import Layer  # Its imports would slow the jobs whose environment is cached.

    uv, began = _find_uv(), time.monotonic()
    env = {name: value for name, value in os.environ.items() if name not in _INTERPRETER_VARIABLES}
    # uv's usual cache has no size limit, so the downloads go where they are removed after the build.
    env = {"UV_CACHE_DIR": str(entry.scratch / "uv")} | env | jobs_index
    env |= {"TMPDIR": str(entry.scratch), "UV_PYTHON_DOWNLOADS": "never", "NO_COLOR": "1"}
    # A worker's own uv cache may be on another disk, and may be emptied while the environment is in use.
    flags = ["--link-mode", "copy" if "UV_CACHE_DIR" in os.environ else "hardlink"]
    if env.get("UV_NO_INDEX", "").lower() not in ("", "0", "false"):  # uv has only the flag, and no such variable.
        flags.append("--no-index")

    def run_uv(*arguments: str | Path) -> None:
        _run([uv, *map(str, arguments)], env, entry.scratch, build_lock)

    names = [line.partition(" --hash=")[0] for line in requirements]
    rest = f" and {len(names) - 5} more" if len(names) > 5 else ""
    _say(f"installing {', '.join(names[:5])}{rest} on {host.hostname()}, on top of {base.path}")
    entry.clear()
    try:
        entry.scratch.mkdir()
        listing = entry.scratch / "requirements.txt"
        listing.write_text("\n".join(requirements) + "\n", encoding="utf-8")
        run_uv("venv", "--quiet", "--no-project", "--python", base.path, entry.environment)
        layer = Layer(entry.environment, base)
        layer.add_placeholders()
        run_uv("pip", "install", "--python", entry.environment / "bin/python", *flags, "--requirement", listing.name)
        layer.finish(requirements, tuple(jobs_index), entry.lock_path)
        remove_tree(entry.scratch)
    except BaseException:
        entry.clear()
        raise
    _say(f"installed the packages in {format_duration(round(time.monotonic() - began, 1))}")


def _find_uv() -> str:
    try:
        from uv import find_uv_bin

        return find_uv_bin()
    except (ImportError, FileNotFoundError):
        if found := shutil.which("uv"):
            return found
    raise ClusterError(f"uv is missing. Run `{sys.executable} -m pip install uv` there")


def _run(argv: list[str], env: dict[str, str], folder: Path, build_lock: int) -> None:
    """uv inherits the lock, so that no other build begins while it still writes, even if this process is killed."""
    lines: deque[str] = deque(maxlen=1000)
    with subprocess.Popen(
        argv,
        env=env,
        cwd=folder,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        pass_fds=[build_lock],
    ) as process:
        for line in process.stdout or ():
            if not line.startswith(b"Using Python "):  # The line names a folder of the cache, which helps nobody.
                os.write(1, line)
                lines.append(line.decode(errors="replace"))
    if process.returncode:
        raise ClusterError(_error_in("".join(lines)) or f"uv ended with code {process.returncode}")


def _error_in(output: str) -> str:
    """Return uv's message as one line. A long one keeps its start, with the package, and its end, with the cause."""
    start = re.search(r"^\s*(error:|×)", output, re.MULTILINE)  # noqa: RUF001 - uv prints this sign
    if start is None:
        return ""
    message, half = " ".join(output[start.start() :].split()).rstrip("."), _MESSAGE_CHARACTERS // 2
    if len(message) > _MESSAGE_CHARACTERS:
        message = f"{message[:half]} [...] {message[-half:]}"
    return f"uv says: {message}"


def _say(text: str) -> None:
    os.write(1, f"xparl: {printable(text)}\n".encode())


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])), Path(sys.argv[2]))
