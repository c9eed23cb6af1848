"""Make an expression such as `learner.history.append(1)` change the actor's own object, and not a copy.

Start with `lookahead.py`, which recognises such an expression. `proxy.py` then runs its steps in the actor.
"""
