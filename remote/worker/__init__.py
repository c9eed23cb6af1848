"""The worker offers one machine to the cluster, and starts and watches its jobs. It never loads a user's code.

Start with `state.py`, which makes the decisions. `server.py` carries them out, and `runner.py` starts the jobs.
"""
