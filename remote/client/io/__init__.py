"""The client's threads and connections."""
