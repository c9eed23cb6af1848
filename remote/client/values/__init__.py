"""The shared values that this process owns: those that it has `put`, and the large results of its calls.

Futures never leave their process, so only the owner counts references, and only it knows where the copies are. Start
with `state.py`, which decides. `owner.py` carries its actions out, over the connections in `claims.py`.
"""
