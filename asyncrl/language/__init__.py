"""Causal language models from transformers, as policies. Importing a module here imports torch."""
