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
    """The kernel keeps the variables that the process began with. Elsewhere, those of this moment must do."""
    try:
        entries = Path("/proc/self/environ").read_bytes().split(b"\0")
    except OSError:
        return dict(os.environb)
    return {name: value for name, equals, value in (entry.partition(b"=") for entry in entries) if name and equals}


initial = _at_start()
fixed: set[bytes] = set()
"""In an actor, the variables of its `env` option, and those that make it a rank of a group."""
missed: list[str] = []
"""In an actor, the variables that were held back from it and that its code has asked for."""


def note_start(own: Container[bytes]) -> None:
    """In an actor. What its creator's program has set counts as set by this one too."""
    global initial
    initial = {name: value for name, value in os.environ._data.items() if name not in own}  # type: ignore[attr-defined]


def set_by_program() -> dict[bytes, bytes | None]:
    """None for one that it removed."""
    now: dict[bytes, bytes] = os.environ._data.copy()  # type: ignore[attr-defined]
    names = {name for name, _ in now.items() ^ initial.items()}
    return {name: now.get(name) for name in names if not _DECIDED_BY_THE_CLUSTER.fullmatch(name)}


def needed_at_start() -> dict[bytes, bytes]:
    """Those that come too late for a forked process: thread counts that the program set, and the seed of `hash`."""
    now = os.environb
    found = {name: now[name] for name in THREADS if name in now and now[name] != initial.get(name)}
    return found | {name: initial[name] for name in (b"PYTHONHASHSEED",) if name in initial}


def for_near() -> dict[bytes, bytes | None]:
    now = os.environ._data.copy()  # type: ignore[attr-defined]
    return {name: value for name, value in now.items() if not _OF_A_MACHINE_OR_JOB.fullmatch(name)} | set_by_program()


def may_go_far(name: bytes, value: bytes) -> bool:
    return not (_OF_THE_CLIENTS_MACHINE.fullmatch(name) or looks_secret(name, value))


def for_far(
    near: dict[bytes, bytes | None], own: Iterable[bytes], texts: Iterable[bytes]
) -> tuple[dict[bytes, bytes | None], list[bytes]]:
    """The variables that the program set or that its `texts` name, and the names of the others."""
    wanted = {*own, *(name for text in texts for name in _NAMED.findall(text))}
    sent = {name: value for name, value in near.items() if name in wanted and may_go_far(name, value or b"")}
    return sent, [name for name, value in near.items() if name not in sent and value is not None]


def apply(variables: Iterable[tuple[bytes, bytes | None]]) -> None:
    present = os.environ._data  # type: ignore[attr-defined]
    for name, value in variables:
        if name in fixed or present.get(name) == value:
            continue
        if value is None:
            os.environb.pop(name, None)
        else:
            os.environb[name] = value
        if name == b"TZ" and hasattr(time, "tzset"):
            time.tzset()


def earlier_values(earlier: dict[str, Variables], now: Variables) -> dict[str, Variables]:
    """For each module, what the variables that have changed since any import were at its own. No secrets."""
    names = {name for then in earlier.values() if then != now for name, _ in then.items() ^ now.items()}
    values = {module: {name: then.get(name, initial.get(name)) for name in names} for module, then in earlier.items()}
    return {
        module: {name: value for name, value in then.items() if may_go_far(name, value or b"")}
        for module, then in values.items()
        if then
    }


@contextlib.contextmanager
def as_they_were(then: Variables, keeps_changes: bool) -> Iterator[None]:
    before = {name: os.environb.get(name) for name in then}
    apply(then.items())
    try:
        yield
    finally:
        apply(pair for pair in before.items() if not keeps_changes or os.environb.get(pair[0]) == then[pair[0]])


def note_misses(withheld: Iterable[bytes]) -> None:
    """Have `os.environ` note when one of these is asked for in vain, so that an error can say why it is absent."""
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
