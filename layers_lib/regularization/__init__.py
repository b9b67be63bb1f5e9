"""Layers that add noise in training."""

from layers_lib.regularization._cutout import Cutout
from layers_lib.regularization._drop_connect import DropConnect
from layers_lib.regularization._dropout import Dropout
from layers_lib.regularization._shake_drop import ShakeDrop
from layers_lib.regularization._shake_shake import ShakeShake

__all__ = ["Cutout", "DropConnect", "Dropout", "ShakeDrop", "ShakeShake"]
