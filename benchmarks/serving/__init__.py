"""Benchmarks of serving: W6, a web service under training, and memory under load."""
