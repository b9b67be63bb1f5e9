"""Samplers for generation."""
