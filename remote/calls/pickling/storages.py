"""Finds and attaches the storages that torch keeps in shared memory, under either of its sharing strategies."""

from __future__ import annotations

import functools
import os
import re
from typing import Any, NamedTuple

from remote.system import same_file
from remote.system.same_file import File, Mapped

_MAKER = re.compile(r"/torch_(\d+)_")


class Shared(NamedTuple):
    file: File
    size: int
    names: tuple[bytes, bytes] | None  # The manager's socket and the segment, under the strategy "file_system".


def describe(storage: Any) -> Shared | Mapped | None:
    """Return how a CPU storage is shared, or None if it is not shared or the program did not ask for that."""
    if storage.is_shared() and (shared := _in_shared_memory(storage)):
        if _is_batch(shared):
            return None
        _remember(shared, storage)
        return shared
    # Memory that torch did not allocate, as after `from_numpy`, may belong to a memmap.
    if storage.resizable() or not storage.nbytes() or not same_file.may_be_mapped(storage.data_ptr()):
        return None
    mapped = same_file.mapped_at(storage.data_ptr())
    return mapped if mapped and mapped.is_writable else None


def attach(shared: Shared) -> Any:
    """Map a shared storage into this process. Return None if it cannot be opened from here."""
    import torch

    known = _known().get(shared.file.key)
    if known and (storage := torch.UntypedStorage._new_with_weak_ptr(known.cdata)) is not None:
        return storage
    if (descriptor := shared.file.open(os.O_RDWR)) is None:
        return None
    try:
        if shared.names:
            storage = torch.UntypedStorage._new_shared_filename_cpu(*shared.names, shared.size)
        else:
            storage = torch.UntypedStorage._new_shared_fd_cpu(descriptor, shared.size)
    except RuntimeError:
        return None
    finally:
        os.close(descriptor)
    _remember(shared, storage)
    return storage


@functools.cache
def _known() -> Any:
    """Return weak references to the storages that were sent or received, so that each is mapped only once."""
    from torch.multiprocessing.reductions import SharedCache

    return SharedCache()


def _remember(shared: Shared, storage: Any) -> None:
    from torch.multiprocessing.reductions import StorageWeakRef

    _known()[shared.file.key] = StorageWeakRef(storage)


def _in_shared_memory(storage: Any) -> Shared | None:
    """Describe the storage's segment. Return None for a file that torch has mapped, which torch also calls shared."""
    try:
        descriptor = storage._get_shared_fd()
    except RuntimeError:
        manager, segment, size = storage._share_filename_cpu_()
        path = f"/dev/shm{os.fsdecode(segment)}"
        return Shared(File.at(path) if os.path.exists(path) else same_file.UNKNOWN, size, (manager, segment))
    if descriptor < 0:
        return None
    symlink = f"/proc/self/fd/{descriptor}"
    return Shared(File.at(os.readlink(symlink) if os.path.islink(symlink) else "", descriptor), storage.nbytes(), None)


def _is_batch(shared: Shared) -> bool:
    """Whether the storage is in shared memory only because that is how a DataLoader's worker hands a batch over.

    torch lists the storages that crossed its queues, and names each segment after the process that made it. A segment
    that this process or its parent made is the program's own, even if it has crossed a queue too.
    """
    import multiprocessing

    from torch.multiprocessing.reductions import shared_cache

    file = shared.file
    if shared_cache.get(shared.names[1] if shared.names else (file.inode, file.device)) is None:
        return False
    if (known := _known().get(file.key)) and not known.expired():
        return False
    maker, parent = _MAKER.search(file.path), multiprocessing.parent_process()
    return not maker or int(maker[1]) not in (os.getpid(), parent and parent.pid)
