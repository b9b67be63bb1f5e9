"""The blocks that networks are made of."""

from layers_lib.blocks._feed_forward import FeedForward
from layers_lib.blocks._gated_residual import GatedResidualBlock
from layers_lib.blocks._residual import Residual

__all__ = ["FeedForward", "GatedResidualBlock", "Residual"]
