"""What the master knows of jobs, workers, clients and users, and how it stores that.
Start with `cluster_state.py`, then `job_lifecycle.py`."""
