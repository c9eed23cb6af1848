"""Sharing a GPU between high and low jobs: the low ones are throttled, and preempted if memory runs short.

Start with `manager.py`. It feeds `throttle.py`, which asks `pacer.py`, which runs the algorithm in `controller.py`.
"""
