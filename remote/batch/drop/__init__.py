"""Drop folders: each file that appears in `DIR/<user>/` is run once, and gets its result beside it.

Start with `watcher.py`."""
