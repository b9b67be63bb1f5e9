"""Losses, with their metrics and samplers."""
