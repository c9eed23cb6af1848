"""Starts the processes of a cluster: on this machine (`daemons/`), or on others (`ssh/`, `slurm/`, `lan/`).
Start with `daemon.py`, which is the program that each daemon runs. `embedded.py` is that of an embedded cluster."""
