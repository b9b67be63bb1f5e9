"""Reads specs from source. Nothing here imports TensorFlow."""
