"""`remote.timeline`: the log of the program's calls (`remote/client/call_log.py`) as a trace that Perfetto opens.

Start with `trace.py`. It gets each call's times from `spans.py`, which puts all workers on one clock (`clocks.py`).
"""
