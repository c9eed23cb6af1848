"""The options that say what a job needs, checked once for the decorator and the command line alike.

Start with `actor_options.py`.
"""
