"""Convolutions and pools in one to three dimensions. `_sliding` has their ops."""
