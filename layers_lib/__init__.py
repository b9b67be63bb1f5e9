"""Keras 3 layers whose docstrings are specifications. Use as `import layers_lib as ll`."""

from layers_lib import _backend  # noqa: F401  Must come first: it checks Keras's backend.

# isort: split
from layers_lib import research
from layers_lib.convolution import Conv, ConvBlock
from layers_lib.losses.cross_entropy import chunked_cross_entropy
from layers_lib.losses.cross_entropy_head import CrossEntropyHead
from layers_lib.losses.logistic import (
    BitsPerDim,
    DiscretizedMixLogisticLoss,
    discretized_mix_logistic_loss,
    mix_logistic_parameter_count,
    sample_discretized_mix_logistic,
)
from layers_lib.memory import (
    Recompute,
    RecomputeStack,
    ReversibleStack,
    recompute_grad,
    recompute_model,
)
from layers_lib.normalization import GroupNorm, InstanceNorm, LayerNorm, layer_norm
from layers_lib.regularization import Dropout, ShakeShake
from layers_lib.sets import GlobalPool

__all__ = [
    "BitsPerDim",
    "Conv",
    "ConvBlock",
    "CrossEntropyHead",
    "DiscretizedMixLogisticLoss",
    "Dropout",
    "GlobalPool",
    "GroupNorm",
    "InstanceNorm",
    "LayerNorm",
    "Recompute",
    "RecomputeStack",
    "ReversibleStack",
    "ShakeShake",
    "chunked_cross_entropy",
    "discretized_mix_logistic_loss",
    "layer_norm",
    "mix_logistic_parameter_count",
    "recompute_grad",
    "recompute_model",
    "research",
    "sample_discretized_mix_logistic",
]
