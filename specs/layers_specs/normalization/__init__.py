"""Specs of the normalization family."""
