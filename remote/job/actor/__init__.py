"""An actor's process. Start with `main.py`."""
