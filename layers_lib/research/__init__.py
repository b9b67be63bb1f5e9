"""Ports that few models use, held to the same standard as the rest."""

from layers_lib.research._conv_gru import ConvGRU
from layers_lib.research._nalu import NALU
from layers_lib.research._scheduled_mix import ScheduledMix
from layers_lib.research._sliced_wasserstein import sliced_wasserstein_distance
from layers_lib.research._targeted_dropout import TargetedDropout

__all__ = ["NALU", "ConvGRU", "ScheduledMix", "TargetedDropout", "sliced_wasserstein_distance"]
