"""Specs of `layers_lib.research`."""
