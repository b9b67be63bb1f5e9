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
from layers_specs._declare.kit import Kit

__all__ = [
    "Array",
    "Hard",
    "Kit",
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
