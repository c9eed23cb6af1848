"""The shared values that a worker holds. It sees each one as a file, and never looks inside.

Start with `store.py`, which holds the files as `../value_ledger.py` decides. `job_requests.py` and `peer_requests.py`
serve them, `streams.py` sends them to other machines, and `service.py` joins them to the worker.
"""
