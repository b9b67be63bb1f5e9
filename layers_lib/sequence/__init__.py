"""Timing signals and shifts."""
