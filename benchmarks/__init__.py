"""Speed and memory, as ratios over peers measured in the same run. `make bench` runs it; see docs/performance.md."""
