"""Specs of the layers that add noise in training."""
