"""Learns from Linux's inotify which files in some folders have changed, without looking at each file."""

from __future__ import annotations

import ctypes
import errno
import os
import struct

_MODIFY, _ATTRIBUTES, _CLOSE_WRITE, _MOVED_FROM, _MOVED_TO = 0x2, 0x4, 0x8, 0x40, 0x80
_CREATE, _DELETE, _OVERFLOW, _REMOVED, _ONLY_FOLDERS = 0x100, 0x200, 0x4000, 0x8000, 0x1000000
_EVENTS = _MODIFY | _ATTRIBUTES | _CLOSE_WRITE | _MOVED_FROM | _MOVED_TO | _CREATE | _DELETE | _ONLY_FOLDERS
_HEADER = struct.Struct("iIII")


class FolderWatch:
    """The kernel limits each user's watches. Once one is refused, `changes` always returns None."""

    def __init__(self, wanted: bool = True) -> None:
        self._libc = ctypes.CDLL(None, use_errno=True)
        available = wanted and hasattr(self._libc, "inotify_init1")
        self._fd: int = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC) if available else -1
        self._folders: dict[int, str] = {}

    def add(self, folder: str) -> None:
        """Watch the folder's own entries, but not those of its subfolders."""
        if self._fd >= 0:
            number = self._libc.inotify_add_watch(self._fd, os.fsencode(folder), _EVENTS)
            if number >= 0:
                self._folders[number] = folder
            elif ctypes.get_errno() in (errno.ENOSPC, errno.ENOMEM):
                self.close()

    def changes(self) -> dict[str, bool] | None:
        """Return the paths changed since the last call, each with whether it was written. None means unknown."""
        found: dict[str, bool] = {}
        complete = self._fd >= 0
        while self._fd >= 0:
            try:
                data = os.read(self._fd, 1 << 14)
            except BlockingIOError:
                break
            offset = 0
            while offset < len(data):
                number, events, _, length = _HEADER.unpack_from(data, offset)
                offset += _HEADER.size + length
                complete &= not events & _OVERFLOW
                if events & _REMOVED:
                    self._folders.pop(number, None)
                elif length and number in self._folders:
                    name = os.fsdecode(data[offset - length : offset].rstrip(b"\0"))
                    path = os.path.join(self._folders[number], name)
                    found[path] = found.get(path, False) or bool(events & _MODIFY)
        return found if complete else None

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
            self._fd = -1
