"""How calls and their results travel between a caller and an actor.

Start with `stream.py`, which explains the format. `channel.py` has the sockets, and `pickling/` turns values to bytes.
"""
