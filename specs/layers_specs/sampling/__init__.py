"""Specs of the samplers."""
