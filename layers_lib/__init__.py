"""Keras 3 layers whose docstrings are specifications. Use as `import layers_lib as ll`."""

from layers_lib import _backends  # noqa: F401  Must come first: it checks Keras's backend.

# isort: split
from layers_lib import research
from layers_lib.attention.additive import AdditiveAttention
from layers_lib.attention.dot_product import dot_product_attention
from layers_lib.attention.multi_head import Attention
from layers_lib.blocks.experts import MixtureOfExperts
from layers_lib.blocks.feed_forward import FeedForward
from layers_lib.blocks.gated_residual import GatedResidualBlock
from layers_lib.blocks.residual import Residual
from layers_lib.convolution.block import ConvBlock
from layers_lib.convolution.constraints import ZeroMean
from layers_lib.convolution.conv import Conv
from layers_lib.convolution.masked import MaskedConv
from layers_lib.convolution.partial import PartialConv
from layers_lib.convolution.pool import Pool
from layers_lib.graph import DiffusionConv
from layers_lib.insight.finding import find_nonfinite
from layers_lib.insight.health import tensor_health
from layers_lib.insight.monitor import GradientMonitor
from layers_lib.insight.tuner import TunerCallback
from layers_lib.losses.chunked_cross_entropy import chunked_cross_entropy
from layers_lib.losses.cross_entropy import CrossEntropyLoss, cross_entropy
from layers_lib.losses.cross_entropy_head import CrossEntropyHead
from layers_lib.losses.gaussian_kl import gaussian_kl_divergence
from layers_lib.losses.logistic_loss import (
    BitsPerDim,
    DiscretizedMixLogisticLoss,
    discretized_mix_logistic_loss,
)
from layers_lib.losses.logistic_mixture import mix_logistic_parameter_count
from layers_lib.losses.logistic_sampling import sample_discretized_mix_logistic
from layers_lib.memory.function import recompute_grad
from layers_lib.memory.model import recompute_model
from layers_lib.memory.reversible import ReversibleStack
from layers_lib.memory.stack import RecomputeStack
from layers_lib.memory.trainer import low_memory_trainer
from layers_lib.memory.wrapper import Recompute
from layers_lib.normalization.group_normalization import GroupNorm, InstanceNorm
from layers_lib.normalization.layer_normalization import LayerNorm, layer_norm
from layers_lib.normalization.rms_normalization import RMSNorm, rms_norm
from layers_lib.normalization.weight_normalization import WeightNorm
from layers_lib.recurrent import SRU
from layers_lib.regularization.cutout import Cutout
from layers_lib.regularization.drop_connect import DropConnect
from layers_lib.regularization.dropout import Dropout
from layers_lib.regularization.shake_drop import ShakeDrop
from layers_lib.regularization.shake_shake import ShakeShake
from layers_lib.sampling.categorical import sample_categorical
from layers_lib.sequence.rotary import rotary_embedding
from layers_lib.sequence.shift import shift
from layers_lib.sequence.timing import AddTimingSignal, timing_signal
from layers_lib.sets import GlobalPool

__all__ = [
    "SRU",
    "AddTimingSignal",
    "AdditiveAttention",
    "Attention",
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
    "MixtureOfExperts",
    "PartialConv",
    "Pool",
    "RMSNorm",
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
    "dot_product_attention",
    "find_nonfinite",
    "gaussian_kl_divergence",
    "layer_norm",
    "low_memory_trainer",
    "mix_logistic_parameter_count",
    "recompute_grad",
    "recompute_model",
    "research",
    "rms_norm",
    "rotary_embedding",
    "sample_categorical",
    "sample_discretized_mix_logistic",
    "shift",
    "tensor_health",
    "timing_signal",
]
