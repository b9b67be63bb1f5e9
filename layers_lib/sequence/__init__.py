"""Timing signals and shifts."""

from layers_lib.sequence._shift import shift
from layers_lib.sequence._timing import AddTimingSignal, timing_signal

__all__ = ["AddTimingSignal", "shift", "timing_signal"]
