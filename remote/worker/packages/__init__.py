"""The environments that hold the packages which jobs ask for.

Start with `builds.py`, which runs `builder.py` as a process and hands its environment to the jobs that wait.
"""
