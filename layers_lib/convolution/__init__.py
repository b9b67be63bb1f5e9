"""Convolutions in one to three dimensions."""

from layers_lib.convolution._block import ConvBlock
from layers_lib.convolution._conv import Conv

__all__ = ["Conv", "ConvBlock"]
