"""Normalization layers."""

from layers_lib.normalization.layer_normalization import LayerNorm, layer_norm

__all__ = ["LayerNorm", "layer_norm"]
