"""Speed and memory as ratios, measured side by side. Run one as `python -m benchmarks.NAME`."""
