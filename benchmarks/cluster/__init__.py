"""Benchmarks of many receivers: W7, and what each connected actor process costs a learner."""
