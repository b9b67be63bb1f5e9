"""Specs of the losses family."""
