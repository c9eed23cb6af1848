"""A high job and low ones on the same card: holding the low ones back, and making them give way."""
