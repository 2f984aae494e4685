"""Statistics and their display."""
