"""Specs of the convolution family."""

from layers_specs.convolution.block import ConvBlock
from layers_specs.convolution.conv import Conv

__all__ = ["Conv", "ConvBlock"]
