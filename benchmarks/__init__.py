"""asyncrl against its peers on the same work. Run `python -m benchmarks --help`."""
