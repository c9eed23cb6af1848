"""The program's code: its modules as the client imported them, and its main script's imports and namespace.

Start with `modules.py`.
"""
