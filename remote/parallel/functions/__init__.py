"""`remote.remote_function`: plain functions that run in warm processes, on the dispatcher of pools.

Start with `decorator.py`. A call waits in a queue (`calls.py`) until `dispatcher.py` has a process for it.
"""
