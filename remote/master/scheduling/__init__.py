"""Which request gets which worker's resources, and in which order. `master.worker_manager` drives these modules.
Start with `worker_capacity.py` and `queue.py`."""
