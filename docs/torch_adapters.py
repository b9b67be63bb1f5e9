"""PyTorch's own layers, mapped onto this library's specs."""

import torch

from layers_conform import Adapter

layer_norm = Adapter(
    torch.nn.LayerNorm,
    arguments={"epsilon": "eps", "center": "bias", "scale": None, "axis": None},
    sizes={"normalized_shape": "depth"},
    weights={"gamma": "weight", "beta": "bias"},
)
