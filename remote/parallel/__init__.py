"""Many actors at once: pools, executors, groups and iterations, all built on ordinary actors.

Start with `pools/dispatcher.py`, `group.py` or `iteration/iterate.py`.
"""
