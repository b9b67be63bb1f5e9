"""Specs of the blocks that networks are made of."""
