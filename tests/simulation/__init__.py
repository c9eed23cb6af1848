"""A seeded simulator: the real master and worker state machines, on a network, disk and clock that misbehave."""
