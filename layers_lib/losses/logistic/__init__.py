"""The discretized logistic mixture."""

from layers_lib.losses.logistic._loss import (
    BitsPerDim,
    DiscretizedMixLogisticLoss,
    discretized_mix_logistic_loss,
)
from layers_lib.losses.logistic._mixture import mix_logistic_parameter_count
from layers_lib.losses.logistic._sampling import sample_discretized_mix_logistic

__all__ = [
    "BitsPerDim",
    "DiscretizedMixLogisticLoss",
    "discretized_mix_logistic_loss",
    "mix_logistic_parameter_count",
    "sample_discretized_mix_logistic",
]
