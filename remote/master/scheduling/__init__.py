"""Which request gets which worker's resources, and in which order."""
