"""A high and a low job on one GPU. Run as `python -m benchmarks.sharing`."""
