"""Tokens, the keys that derive from them, and the code that confirms an invitation.
Start with `tokens.py`."""
