"""Many actors at once: functions, pools, executors, groups and iterations, all built on ordinary actors.

Start with `pools/dispatcher.py`, `functions/decorator.py`, `group.py` or `iteration/iterate.py`.
"""
