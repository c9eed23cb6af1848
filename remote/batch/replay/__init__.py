"""Replaying a timed trace of jobs: reading it, submitting it, and reporting how each job fared.

Start with `replayer.py`."""
