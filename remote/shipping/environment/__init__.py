"""What a new actor inherits from its creator's process: variables, logging, warnings, seeds and libraries' settings.

Start with `context.py`.
"""
