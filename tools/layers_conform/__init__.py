"""The judge: checks any implementation against a docstring spec."""
