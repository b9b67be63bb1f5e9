"""KerasHub's layers, mapped onto this library's specs. See findings.md."""

from typing import Any

import keras_hub
from keras import ops
from keras_hub.src.models.llama.llama_layernorm import LlamaLayerNorm
from keras_hub.src.models.mixtral.mixtral_decoder import MixtralSparseMoeBlock
from keras_hub.src.models.siglip.siglip_loss import SigLIPLoss

from layers_conform import Adapter

rms_norm = Adapter(LlamaLayerNorm, arguments={"scale": None, "axis": None}, cases={"mask": None})


def _turn(x: Any, positions: Any = None, *, base: float = 10000.0) -> Any:
    return keras_hub.layers.RotaryEmbedding(base, dtype=x.dtype)(x, positions=positions)


rotary = Adapter(_turn, arguments=dict.fromkeys(["layout", "fraction", "scaling"]))


class Experts(MixtralSparseMoeBlock):
    """Returns only the outputs, without the router's logits."""

    def call(self, inputs: Any, training: bool = False) -> Any:
        return super().call(inputs, training=training)[0]


def pairwise_loss(logits: Any, matches: Any) -> Any:
    loss = SigLIPLoss(reduction=None, dtype=logits.dtype)
    return loss(ops.where(matches, 1.0, -1.0), logits)


def plain_pairwise_loss(logits: Any, matches: Any) -> Any:
    return ops.sum(ops.softplus(ops.where(matches, -logits, logits)), -1)
