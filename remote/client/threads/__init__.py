"""Which thread does a connection's work: the caller that waits for a reply, or else the client's I/O thread.

Start with `waiting.py`, and then read `io_thread.py`.
"""
