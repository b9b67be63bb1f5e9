"""Normalization layers."""

from layers_lib.normalization.group_normalization import GroupNorm, InstanceNorm
from layers_lib.normalization.layer_normalization import LayerNorm, layer_norm
from layers_lib.normalization.weight_normalization import WeightNorm

__all__ = ["GroupNorm", "InstanceNorm", "LayerNorm", "WeightNorm", "layer_norm"]
