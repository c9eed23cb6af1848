"""What of a program travels to its actors: its code, its state, its environment and its files.

A *slot* is one version of one of the script's globals or class attributes, pickled. A *view* holds the slots and the
changes to modules that one call must see. A *snapshot* records a module's globals, so that a later change to them, a
*setting*, can be found. An actor is *near* if its worker shares the client's folder. A *far* actor works in a *mirror*
of that folder and gets no secrets. *At home* means in the client's process or on its disk.

Start with `environment/context.py`, for what a new actor is told, and `state/views.py`, for what each call sees.
"""

from contextlib import AbstractContextManager
from types import ModuleType

from remote.shipping import imports


def watch_imports() -> None:
    """Install the import hook. Every process that imports `remote` does this, so `state` is loaded only on demand."""
    imports.install(_record_import)
    if imports.unseen_modules():
        from remote.shipping.state.module_changes import history

        history.adopt_unseen()


def _record_import(module: ModuleType) -> AbstractContextManager[None]:
    from remote.shipping.state.module_changes import history

    return history.importing(module)
