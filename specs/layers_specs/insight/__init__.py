"""Specs of the tools that see inside training."""
