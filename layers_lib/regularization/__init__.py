"""Layers that add noise in training."""

from layers_lib.regularization._dropout import Dropout
from layers_lib.regularization._shake_shake import ShakeShake

__all__ = ["Dropout", "ShakeShake"]
