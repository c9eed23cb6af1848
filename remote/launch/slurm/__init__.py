"""`xparl launch slurm`: workers in Slurm allocations, as many as the queue needs."""
