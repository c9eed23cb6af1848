"""The master's handlers for each kind of peer and request."""
