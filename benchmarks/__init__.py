"""Each module with a `main` is a benchmark: `python -m benchmarks.namespace`."""
