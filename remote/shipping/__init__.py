"""What of a program travels to its actors: its code, its state, its environment and its files.

`environment/context.py` lists what a new actor is told. `state/views.py` says how each call finds the state that it
must see. Importing `remote` imports `imports.py`, so that module and `project.py` use only the standard library.
"""
