"""Specs of timing signals and shifts."""
