"""Holds a wrapper around probe blocks to the same blocks, plain."""
