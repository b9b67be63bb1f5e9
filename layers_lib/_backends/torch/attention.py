"""Attention by PyTorch's fused op, where nothing but causality hides a key."""

from collections.abc import Callable
from typing import Any

import keras
import torch
from torch.nn.functional import scaled_dot_product_attention

from layers_lib._backends.torch.gradients import can_be_custom


def averaged(plain: Callable[..., Any], rule: Any, tensors: Any, constants: Any) -> Any:
    query, key, value, *bias = tensors
    queries, keys = query.shape[1], key.shape[1]
    has_window = rule.window is not None and rule.window < max(queries, keys)
    is_bare = not (bias or constants or rule.soft_cap or has_window)
    lines_up = not rule.causal or queries in (1, keys)  # The op lines up the first of each.
    fits = query.shape[-1] == value.shape[-1] and query.numel() and keys and not query.is_meta
    if not (is_bare and lines_up and fits and can_be_custom(tensors)):
        return plain(rule, tensors, constants)
    q, k, v = (x.contiguous().transpose(1, 2) for x in tensors)
    if not query.is_cpu:  # There, grouped heads may be given to a kernel that holds all the scores.
        k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    with torch.autocast(query.device.type, enabled=False):
        fused = scaled_dot_product_attention(
            q, k, v, is_causal=rule.causal and queries > 1, scale=1.0, enable_gqa=query.is_cpu
        )
    return _ToAnyOrder.apply(lambda *given: plain(rule, given, []), fused.transpose(1, 2), *tensors)


class _ToAnyOrder(torch.autograd.Function):
    """Leaves a first gradient to the op, which has no second, and any other to `plain`."""

    @staticmethod
    def forward(ctx: Any, plain: Any, fused: Any, *tensors: Any) -> Any:
        ctx.plain = plain
        ctx.save_for_backward(*tensors)
        return fused.clone()  # The op needs its own unchanged.

    @staticmethod
    def backward(ctx: Any, d_output: Any) -> tuple[Any, ...]:
        if not torch.is_grad_enabled():
            return None, d_output, None, None, None
        sources = [x.view_as(x) if x.requires_grad else x.detach() for x in ctx.saved_tensors]
        with keras.device(str(d_output.device)):
            output = ctx.plain(*(x.requires_grad_() for x in sources))
        return None, None, *torch.autograd.grad(output, sources, d_output, create_graph=True)
