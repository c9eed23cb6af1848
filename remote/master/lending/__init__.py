"""Loans of CPUs from jobs that wait to the work that they wait for, and the deadlocks that no loan can end.

Start with `lending_service.py`. Who shares CPUs with whom is part of the state, in `state/shared_cpus.py`.
"""
