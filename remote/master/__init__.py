"""The master: one record of who holds what, and the queue for the rest. It never loads a user's code.
Start with `cluster.py`, which takes every message, and `worker_manager.py`, which grants resources."""
