"""Turns users' values and exceptions into bytes and back.

Start with `values.py`. It hands each kind of value that plain pickle would get wrong to one of the other modules.
"""
