"""The monitor's HTTP routes, which each module lists in `ROUTES`. Start with `cluster.py`.

The routes under `/ui/` serve the pages and are internal. The others are public.
"""
