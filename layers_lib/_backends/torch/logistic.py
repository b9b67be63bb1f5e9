"""The logistic mixture's likelihood with its derived gradient."""

from collections.abc import Callable
from typing import Any

import keras
import torch

from layers_lib._backends.torch.gradients import can_be_custom
from layers_lib._backends.torch.loops import fold

_BLOCK_ELEMENTS = 2**21


def scores(plain: Callable[..., Any], kernel: Any, parameters: Any, level: Any) -> Any:
    is_trained = parameters.requires_grad and torch.is_grad_enabled()
    if not (is_trained and can_be_custom([parameters])):
        return plain(kernel, parameters, level)
    return _Scores.apply(kernel, parameters, level)


class _Scores(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: Any, parameters: Any, level: Any) -> Any:
        def visit(state: Any, start: int, size: int) -> Any:
            rows = slice(start, start + size)
            return state, kernel(parameters[rows].to(getattr(torch, kernel.wide)), level[rows])[0]

        count, depth = parameters.shape
        # On a CPU, a block's loss and gradient are found while it is in the cache.
        size = _BLOCK_ELEMENTS // depth if parameters.is_cpu else count
        loss, jacobian = fold(visit, (), count, max(size, 1))[1]
        ctx.kernel = kernel
        ctx.save_for_backward(parameters, level, jacobian)
        return loss.reshape(count).clone()

    @staticmethod
    def backward(ctx: Any, d_loss: Any) -> tuple[None, Any, None]:
        parameters, level, jacobian = ctx.saved_tensors
        if not torch.is_grad_enabled():
            return None, jacobian * d_loss[:, None], None
        with keras.device(str(d_loss.device)):  # A higher order differentiates the plain formula.
            loss = ctx.kernel.score(parameters, level)[0]
        return None, torch.autograd.grad(loss, parameters, d_loss, create_graph=True)[0], None
