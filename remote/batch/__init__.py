"""Batch commands on the submitter's side: describing, submitting and following jobs, and fetching their results.

Start with `command_spec.py`, then `submission.py` and `following.py`."""
