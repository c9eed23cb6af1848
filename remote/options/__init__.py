"""The options that say what a job needs, checked once for the decorator and the command line alike.

They are all in `actor_options.py`.
"""
