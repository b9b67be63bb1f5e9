"""Ports that few models use, held to the same standard as the rest."""

from layers_lib.research.conv_gru import ConvGRU
from layers_lib.research.nalu import NALU
from layers_lib.research.scheduled_mix import ScheduledMix
from layers_lib.research.sliced_wasserstein import sliced_wasserstein_distance
from layers_lib.research.targeted_dropout import TargetedDropout

__all__ = ["NALU", "ConvGRU", "ScheduledMix", "TargetedDropout", "sliced_wasserstein_distance"]
