"""Running commands in Podman or Docker.

Start with `run_arguments.py`, which builds the command line.
"""
