"""Connections between processes: ZeroMQ sockets, the event loop, and the relay through the master.

Start with `connection.py` and `listener.py`, the two ends of a control connection. `session.py` is the blocking form.
"""
