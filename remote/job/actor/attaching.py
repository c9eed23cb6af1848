"""Make the actor a client when the master asks for that, so that it can lend its CPUs or give borrowed ones back."""

from __future__ import annotations

import threading

from remote.client import connect

_loaded = threading.Event()


def note_loaded() -> None:
    """The creator's settings have arrived, which a client in this process takes over."""
    _loaded.set()


def attach_soon() -> None:
    threading.Thread(target=_attach, name="xparl-attach", daemon=True).start()


def _attach() -> None:
    _loaded.wait()
    connect.current_core()
