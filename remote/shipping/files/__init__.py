"""Which of the program's files its actors get. `selection.py` packs those that are sent in bundles, and `tree.py`
describes the project's folders to far actors.
"""
