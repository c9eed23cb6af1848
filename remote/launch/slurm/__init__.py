"""`xparl launch slurm`: workers in Slurm allocations, as many as the queue needs.
Start with `launcher.py`, which carries out what `autoscaler.py` decides."""
