"""Users' values and exceptions as bytes. Start with `values.py`."""
