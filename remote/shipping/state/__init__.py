"""The script's globals and the program's changes to its modules, as each call must see them.

Start with `views.py`. The client sends a view through `updates.py`, and the actor applies it in `receiver.py`.
"""
