"""The user's side of a cluster. Only the two names below are public here.

Start with `connect.py`, `decorator.py` and `handle.py`. A call then goes through `io/call_queue.py` to `futures.py`.
"""

from remote.client.connect import disconnect, get_global_client

__all__ = ["disconnect", "get_global_client"]
