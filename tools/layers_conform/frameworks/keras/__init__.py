"""Keras layers, losses and metrics as a kind of target, on any backend."""
