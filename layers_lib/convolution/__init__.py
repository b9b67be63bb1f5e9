"""Convolutions and pools in one to three dimensions."""

from layers_lib.convolution._block import ConvBlock
from layers_lib.convolution._constraints import ZeroMean
from layers_lib.convolution._conv import Conv
from layers_lib.convolution._masked import MaskedConv
from layers_lib.convolution._partial import PartialConv
from layers_lib.convolution._pool import Pool

__all__ = ["Conv", "ConvBlock", "MaskedConv", "PartialConv", "Pool", "ZeroMean"]
