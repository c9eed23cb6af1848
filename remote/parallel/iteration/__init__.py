"""`remote.iterate`: rounds over data that stays with its actors.

Start with `iterate.py`, which runs the rounds, and then read `coordinator.py`, which looks after the actors.
"""
