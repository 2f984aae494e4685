"""Child processes: starting them, calling them and ending them."""
