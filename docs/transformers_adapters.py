"""Parts of Hugging Face's Llama and Mixtral, mapped onto this library's specs. See findings.md."""

import types
from typing import Any

import numpy as np
import torch
from transformers import LlamaConfig, MixtralConfig
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.models.llama import modeling_llama as llama
from transformers.models.mixtral.modeling_mixtral import MixtralSparseMoeBlock

from layers_conform import Adapter
from layers_specs import choice

rms_norm = Adapter(
    llama.LlamaRMSNorm,
    arguments={"epsilon": "eps", "scale": None, "axis": None},
    sizes={"hidden_size": "depth"},
    weights={"gamma": "weight"},
)


def _turn(x: Any, positions: Any = None, *, base: float, scaling: Any) -> Any:
    rope = {"rope_type": "default", **(scaling or {}), "rope_theta": float(base)}
    config = LlamaConfig(head_dim=x.shape[-1], rope_parameters=rope)
    positions = torch.arange(x.shape[1])[None] if positions is None else positions
    # As in a model that was cast with `.to(dtype)`.
    cos, sin = llama.LlamaRotaryEmbedding(config).to(x.dtype)(x, positions)
    return llama.apply_rotary_pos_emb(x, x, cos, sin, unsqueeze_dim=2)[0]


rotary = Adapter(
    _turn, arguments={"layout": None, "fraction": None}, cases={"heads": choice((2,), (1,))}
)


def _attend(query: Any, key: Any, value: Any, bias: Any = None, scale: Any = None) -> Any:
    groups = query.shape[2] // key.shape[2]
    module = types.SimpleNamespace(num_key_value_groups=groups, training=False)
    heads_first = (x.transpose(1, 2) for x in (query, key, value))
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    return llama.eager_attention_forward(module, *heads_first, bias, scale)[0]


attention = Adapter(
    _attend, arguments=dict.fromkeys(["attention_mask", "causal", "window", "segments", "soft_cap"])
)


def _mixtral(experts: int, hidden_units: int, depth: int) -> torch.nn.Module:
    config = MixtralConfig(
        hidden_size=depth,
        intermediate_size=int(hidden_units),
        num_local_experts=int(experts),
        num_attention_heads=1,
        num_key_value_heads=1,
        experts_implementation="eager",
    )
    return MixtralSparseMoeBlock(config)


def _gate_first(kernel: Any) -> Any:
    return np.roll(kernel, kernel.shape[-1] // 2, -1).swapaxes(1, 2)


_OF_EXPERTS = ["top_k", "renormalize", "balance", "activation", "gated"]
experts = Adapter(
    _mixtral,
    arguments=dict.fromkeys([*_OF_EXPERTS, "kernel_initializer", "kernel_regularizer"]),
    sizes={"depth": "depth"},
    weights={
        "router": ("gate.weight", np.transpose),
        "hidden_kernel": ("experts.gate_up_proj", _gate_first),
        "output_kernel": ("experts.down_proj", lambda kernel: kernel.swapaxes(1, 2)),
    },
    cases={"balance": 0, "mask": None},
)


def next_token_loss(logits: Any, labels: Any) -> Any:
    return ForCausalLMLoss(logits, labels, logits.shape[-1])


def plain_next_token_loss(logits: Any, labels: Any) -> Any:
    return -logits[:, :-1].log_softmax(-1).gather(-1, labels[:, 1:, None].long()).mean()


class Decoder(torch.nn.Module):
    """One block of Llama, the reference for `CheckpointedDecoder`."""

    def __init__(self) -> None:
        super().__init__()
        sizes = {"hidden_size": 4, "intermediate_size": 6, "num_attention_heads": 2}
        config = LlamaConfig(vocab_size=3, num_hidden_layers=1, use_cache=False, **sizes)
        self.model = llama.LlamaModel(config)
        del self.model.embed_tokens

    def forward(self, x: Any) -> Any:
        return self.model(inputs_embeds=x).last_hidden_state


class CheckpointedDecoder(Decoder):
    def __init__(self) -> None:
        super().__init__()
        self.model.embed_tokens = torch.nn.Identity()
        self.model.gradient_checkpointing_enable()
