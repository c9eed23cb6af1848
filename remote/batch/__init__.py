"""Batch commands, from the side of the person who submits them."""
