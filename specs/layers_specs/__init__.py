"""Docstring specs with float64 NumPy references, and the vocabulary for writing your own."""

from layers_specs._declare.decorator import Hard, choice, spec
from layers_specs._declare.kinds import (
    Array,
    Layer,
    Loss,
    Metric,
    Probe,
    Result,
    Shape,
    Weight,
    Weights,
)

__all__ = [
    "Array",
    "Hard",
    "Layer",
    "Loss",
    "Metric",
    "Probe",
    "Result",
    "Shape",
    "Weight",
    "Weights",
    "choice",
    "spec",
]
