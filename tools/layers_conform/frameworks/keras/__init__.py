"""Keras, on any backend."""
