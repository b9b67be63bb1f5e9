"""Normalization layers."""

from layers_lib.normalization.group_normalization import GroupNorm, InstanceNorm
from layers_lib.normalization.layer_normalization import LayerNorm, layer_norm

__all__ = ["GroupNorm", "InstanceNorm", "LayerNorm", "layer_norm"]
