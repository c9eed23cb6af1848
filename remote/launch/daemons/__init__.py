"""Starts and stops this machine's daemons: masters, workers, monitors and Slurm launchers.
Start with `start_stop.py`. The daemons themselves run `remote.launch.daemon`."""
