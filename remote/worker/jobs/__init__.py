"""The processes of jobs, and the templates that they are forked from.

Start with `process.py`, which follows one attempt from its fork to its end.
"""
