"""The mirror: the copy of its client's folders in which a far actor works.

Start with `local_copy.py`, the files on disk. `file_hooks.py` intercepts the actor's paths, `on_demand.py` fetches what
they need, and `write_back.py` sends the actor's files to the client.
"""
