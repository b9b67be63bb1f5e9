"""PyTorch's own layers, mapped onto this library's specs. See findings.md."""

from typing import Any

import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from layers_conform import Adapter

layer_norm = Adapter(
    torch.nn.LayerNorm,
    arguments={"epsilon": "eps", "center": "bias", "scale": None, "axis": None},
    sizes={"normalized_shape": "depth"},
    weights={"gamma": "weight", "beta": "bias"},
)

rms_norm = Adapter(
    torch.nn.RMSNorm,
    arguments={"epsilon": "eps", "scale": "elementwise_affine", "axis": None},
    sizes={"normalized_shape": "depth"},
    weights={"gamma": "weight"},
)

group_norm = Adapter(
    torch.nn.GroupNorm,
    arguments={"groups": "num_groups", "epsilon": "eps"}
    | dict.fromkeys(["axis", "center", "scale"]),
    sizes={"num_channels": "channels"},
    weights={"gamma": "weight", "beta": "bias"},
    cases={"groups": 2, "channels": 6},  # A group of one value loses digits.
    call=lambda layer, x: layer(x.movedim(-1, 1).contiguous()).movedim(1, -1),
)
channels_last_group_norm = group_norm.changed(
    call=lambda layer, x: layer(x.movedim(-1, 1)).movedim(1, -1)
)


def _attend(query: Any, key: Any, value: Any, attention_mask: Any = None, scale: Any = None) -> Any:
    heads_first = (x.transpose(1, 2) for x in (query, key, value))
    return functional.scaled_dot_product_attention(
        *heads_first, attn_mask=attention_mask, scale=scale, enable_gqa=True
    ).transpose(1, 2)


attention = Adapter(
    _attend, arguments=dict.fromkeys(["bias", "causal", "window", "segments", "soft_cap"])
)


def _cross_entropy(y_true: Any, logits: Any, label_smoothing: float, ignore_class: Any) -> Any:
    return functional.cross_entropy(
        logits.reshape(-1, logits.shape[-1]),
        y_true.long().reshape(-1),
        ignore_index=-100 if ignore_class is None else int(ignore_class),
        reduction="none",
        label_smoothing=label_smoothing,
    ).reshape(logits.shape[:-1])


cross_entropy = Adapter(_cross_entropy, arguments=dict.fromkeys(["convention", "subtract_entropy"]))


class Block(torch.nn.Module):
    """The reference for `Checkpointed`. It has state, which a replay must not update again."""

    def __init__(self, depth: int) -> None:
        super().__init__()
        self.linear, self.norm = torch.nn.Linear(depth, depth), torch.nn.BatchNorm1d(depth)

    def forward(self, x: Any) -> Any:
        return self.norm(self.linear(x)).tanh()


class Checkpointed(Block):
    def forward(self, x: Any) -> Any:
        return checkpoint(super().forward, x, use_reentrant=False)
