"""What this machine has, and how much of it is in use.

Start with `sampler.py`, which takes the measurements.
"""
