"""Samplers for generation."""

from layers_lib.sampling._categorical import sample_categorical

__all__ = ["sample_categorical"]
