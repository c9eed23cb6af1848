"""The web monitor: a process of its own, and an ordinary client of the master."""
