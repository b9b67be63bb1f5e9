"""Specs of the memory family."""
