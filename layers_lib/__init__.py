"""Keras 3 layers whose docstrings are specifications. Use as `import layers_lib as ll`."""

from layers_lib import _backend  # noqa: F401  Must come first: it checks Keras's backend.

# isort: split
from layers_lib import research
from layers_lib.attention import AdditiveAttention
from layers_lib.blocks import FeedForward, GatedResidualBlock, Residual
from layers_lib.convolution import Conv, ConvBlock, MaskedConv, PartialConv, Pool, ZeroMean
from layers_lib.graph import DiffusionConv
from layers_lib.insight import GradientMonitor, TunerCallback, find_nonfinite, tensor_health
from layers_lib.losses.chunked_cross_entropy import chunked_cross_entropy
from layers_lib.losses.cross_entropy import CrossEntropyLoss, cross_entropy
from layers_lib.losses.cross_entropy_head import CrossEntropyHead
from layers_lib.losses.gaussian_kl import gaussian_kl_divergence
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
from layers_lib.normalization import GroupNorm, InstanceNorm, LayerNorm, WeightNorm, layer_norm
from layers_lib.recurrent import SRU
from layers_lib.regularization import Cutout, DropConnect, Dropout, ShakeDrop, ShakeShake
from layers_lib.sampling import sample_categorical
from layers_lib.sequence import AddTimingSignal, shift, timing_signal
from layers_lib.sets import GlobalPool

__all__ = [
    "SRU",
    "AddTimingSignal",
    "AdditiveAttention",
    "BitsPerDim",
    "Conv",
    "ConvBlock",
    "CrossEntropyHead",
    "CrossEntropyLoss",
    "Cutout",
    "DiffusionConv",
    "DiscretizedMixLogisticLoss",
    "DropConnect",
    "Dropout",
    "FeedForward",
    "GatedResidualBlock",
    "GlobalPool",
    "GradientMonitor",
    "GroupNorm",
    "InstanceNorm",
    "LayerNorm",
    "MaskedConv",
    "PartialConv",
    "Pool",
    "Recompute",
    "RecomputeStack",
    "Residual",
    "ReversibleStack",
    "ShakeDrop",
    "ShakeShake",
    "TunerCallback",
    "WeightNorm",
    "ZeroMean",
    "chunked_cross_entropy",
    "cross_entropy",
    "discretized_mix_logistic_loss",
    "find_nonfinite",
    "gaussian_kl_divergence",
    "layer_norm",
    "mix_logistic_parameter_count",
    "recompute_grad",
    "recompute_model",
    "research",
    "sample_categorical",
    "sample_discretized_mix_logistic",
    "shift",
    "tensor_health",
    "timing_signal",
]
