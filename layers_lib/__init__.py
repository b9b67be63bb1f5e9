"""Keras 3 layers whose docstrings are specifications. Use as `import layers_lib as ll`."""

from layers_lib import _backend  # noqa: F401  Must come first: it checks Keras's backend.
from layers_lib.normalization import LayerNorm, layer_norm

__all__ = [
    "LayerNorm",
    "layer_norm",
]
