"""A user's `XPARL_HOME`: stored tokens, records of daemons, and rescued files.

Start with `locations.py`, which shows the layout.
"""
