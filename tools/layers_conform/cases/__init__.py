"""Draws cases and works out what the reference says about them, in NumPy alone."""
