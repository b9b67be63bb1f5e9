"""Seeing inside training: gradients, values that are not finite, and reports to a tuner."""

from layers_lib.insight._finding import find_nonfinite
from layers_lib.insight._health import tensor_health
from layers_lib.insight._monitor import GradientMonitor
from layers_lib.insight._tuner import TunerCallback

__all__ = ["GradientMonitor", "TunerCallback", "find_nonfinite", "tensor_health"]
