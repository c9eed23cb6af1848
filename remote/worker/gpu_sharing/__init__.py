"""A high job and low ones on the same GPU: holding the low ones back, and making them give way."""
