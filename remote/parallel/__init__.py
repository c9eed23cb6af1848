"""Many actors at once: pools, executors, groups and iterations, all built on ordinary actors."""
