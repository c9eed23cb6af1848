"""A high and a low job on one card. Run as `python -m benchmarks.sharing`."""
