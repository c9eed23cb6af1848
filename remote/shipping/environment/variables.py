"""Which of the client's environment variables an actor gets."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from typing import Any

from remote.protocol.secret_names import looks_secret
from remote.shipping import packages

Variables = dict[bytes, bytes | None]
"""None stands for a variable that is not set."""

THREADS = (b"OMP_NUM_THREADS", b"MKL_NUM_THREADS", b"OPENBLAS_NUM_THREADS")

_DECIDED_BY_THE_CLUSTER = re.compile(
    rb"XPARL(_.*)?|.*_VISIBLE_DEVICES|CUDA_DEVICE_ORDER|(OMP|MKL|OPENBLAS)_NUM_THREADS|PWD"
)
_OF_A_MACHINE_OR_JOB = re.compile(
    _DECIDED_BY_THE_CLUSTER.pattern
    + rb"|(SLURM|SRUN|SBATCH|SALLOC|PBS|LSB|SGE|PMIX?|OMPI|TORCHELASTIC|KUBERNETES)(_.*)?"
    rb"|(SSH|DBUS|XDG_SESSION|JPY)(_.*)?"
    rb"|CUDA_MPS_.*|NVIDIA_.*|GPU_DEVICE_ORDINAL|(NCCL|GLOO)_SOCKET_IFNAME"
    rb"|RANK|LOCAL_RANK|GROUP_RANK|NODE_RANK|WORLD_SIZE|LOCAL_WORLD_SIZE|MASTER_ADDR|MASTER_PORT"
    rb"|DISPLAY|WAYLAND_DISPLAY|XAUTHORITY|XDG_RUNTIME_DIR|TMPDIR|TEMP|TMP"
    rb"|HOSTNAME|HOST|OLDPWD|_|SHLVL|TMUX(_PANE)?|STY|KRB5CCNAME|NOTIFY_SOCKET|INVOCATION_ID|JOURNAL_STREAM"
)
_OF_THE_CLIENTS_MACHINE = re.compile(
    rb"HOME|PATH|USER|USERNAME|LOGNAME|SHELL|MAIL|TERM|(DY)?LD_.*|PYTHONPATH|PYTHONHOME|VIRTUAL_ENV.*|CONDA_.*|XDG_.*"
    rb"|CUDA_HOME|CUDA_PATH|(?i:(https?|all|no|ftp)_proxy)"
)
_NAMED = re.compile(rb"""(?:["'`]|\$\{?|env:) ?([A-Za-z_]\w*)""")


def _at_start() -> dict[bytes, bytes]:
    """Return the variables that the process began with, which Linux keeps. Without /proc, use the present ones."""
    try:
        entries = Path("/proc/self/environ").read_bytes().split(b"\0")
    except OSError:
        return dict(os.environb)
    return {name: value for name, equals, value in (entry.partition(b"=") for entry in entries) if name and equals}


initial = _at_start()
fixed: set[bytes] = set()
"""In an actor, the variables that the client must not override: those of its `env` option and of its rank."""
missed: list[str] = []
"""In an actor, the variables that were withheld and that its code has asked for."""


def note_start(own: Container[bytes]) -> None:
    """In an actor, record the starting variables. `own` are those that its creator set, which count as set here too."""
    global initial
    initial = {name: value for name, value in os.environ._data.items() if name not in own}  # type: ignore[attr-defined]


def set_by_program() -> Variables:
    """Return the variables that the program has set, changed or removed."""
    now: dict[bytes, bytes] = os.environ._data.copy()  # type: ignore[attr-defined]
    names = {name for name, _ in now.items() ^ initial.items()}
    return {name: now.get(name) for name in names if not _DECIDED_BY_THE_CLUSTER.fullmatch(name)}


def needed_at_start() -> dict[bytes, bytes]:
    """Return the variables that must be set before Python starts: the program's thread counts and the hash seed."""
    now = os.environb
    found = {name: now[name] for name in THREADS if name in now and now[name] != initial.get(name)}
    return found | {name: initial[name] for name in (b"PYTHONHASHSEED",) if name in initial}


def for_near() -> Variables:
    now = os.environ._data.copy()  # type: ignore[attr-defined]
    return {name: value for name, value in now.items() if not _OF_A_MACHINE_OR_JOB.fullmatch(name)} | set_by_program()


def may_go_far(name: bytes, value: bytes) -> bool:
    return not (_OF_THE_CLIENTS_MACHINE.fullmatch(name) or looks_secret(name, value))


def for_far(near: Variables, own: Iterable[bytes], texts: Iterable[bytes]) -> tuple[Variables, list[bytes]]:
    """Return the variables that the program set or that its `texts` mention, and the names of the withheld ones."""
    wanted = {*own, *(name for text in texts for name in _NAMED.findall(text))}
    sent = {name: value for name, value in near.items() if name in wanted and may_go_far(name, value or b"")}
    return sent, [name for name, value in near.items() if name not in sent and value is not None]


def apply(variables: Iterable[tuple[bytes, bytes | None]]) -> None:
    present = os.environ._data  # type: ignore[attr-defined]
    for name, value in variables:
        if name in (b"PATH", b"VIRTUAL_ENV"):  # The client's values must not lead away from the actor's packages.
            value = packages.own_variables(value).get(name, value)
        if name in fixed or present.get(name) == value:
            continue
        if value is None:
            os.environb.pop(name, None)
        else:
            os.environb[name] = value
        if name == b"TZ" and hasattr(time, "tzset"):
            time.tzset()


def earlier_values(earlier: dict[str, Variables], now: Variables) -> dict[str, Variables]:
    """For each module, return the values at its import of all variables that differ now from any import's."""
    changed = {name for then in earlier.values() if then != now for name, _ in then.items() ^ now.items()}
    found = {}
    for module, then in earlier.items() if changed else ():
        values = {name: then.get(name, initial.get(name)) for name in changed}
        found[module] = {name: value for name, value in values.items() if may_go_far(name, value or b"")}
    return found


@contextlib.contextmanager
def as_they_were(then: Variables, keeps_changes: bool) -> Iterator[None]:
    """Set variables for one block. With `keeps_changes`, a variable that the block itself changes is not restored."""
    before = {name: os.environb.get(name) for name in then}
    apply(then.items())
    try:
        yield
    finally:
        apply(pair for pair in before.items() if not keeps_changes or os.environb.get(pair[0]) == then[pair[0]])


def note_misses(withheld: Iterable[bytes]) -> None:
    """Make `os.environ` note each lookup of a withheld variable, so that a later error can say why it is absent."""
    names = {os.fsdecode(name) for name in withheld if name not in os.environb}

    class Noting(os._Environ):  # type: ignore[type-arg]
        def __getitem__(self, name: str) -> Any:
            try:
                return super().__getitem__(name)
            except KeyError:
                if name in names and name not in missed:
                    missed.append(name)
                raise

    if names:
        Noting.__name__ = Noting.__qualname__ = "_Environ"
        os.environ.__class__ = Noting
