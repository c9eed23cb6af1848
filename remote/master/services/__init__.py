"""The master's handlers for each kind of peer and request. They read and change `master.state`.
Start with `worker_service.py` and `client_service.py`."""
