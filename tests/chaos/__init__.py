"""Real processes on test hosts, under random kills, freezes and partitions. `make chaos` runs it."""
