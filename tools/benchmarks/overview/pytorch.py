"""PyTorch's side. It runs in a process of its own, so the two frameworks share no threads."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional

from benchmarks import resident


def _by_channel(function: Callable[..., Any]) -> Callable[..., Any]:
    """PyTorch's image ops index channels first, however they lie in memory."""
    return lambda x, *weights: function(x.permute(0, 3, 1, 2), *weights).permute(0, 2, 3, 1)


def _logistic(levels: Any, parameters: Any) -> Any:
    """`peers.usual_logistic_loss` in PyTorch's ops. It has no kernel for this."""
    x = (levels / 127.5 - 1)[..., None]
    logits, rest = parameters.split([10, 90], -1)
    means, log_scales, coefficients = rest.unflatten(-1, (3, 30)).chunk(3, -1)
    (red, green, _), m, c = (y.unbind(-2) for y in (x, means, coefficients.tanh()))
    means = torch.stack([m[0], m[1] + c[0] * red, m[2] + c[1] * red + c[2] * green], -2)
    log_scales = log_scales.clamp(min=-7)
    distance, inverse = x - means, (-log_scales).exp()
    upper, lower, middle = ((distance + step / 255) * inverse for step in (1, -1, 0))
    mass = upper.sigmoid() - lower.sigmoid()
    by_density = middle - log_scales - 2 * functional.softplus(middle) - math.log(127.5)
    log_mass = torch.where(mass > 1e-5, mass.clamp(min=1e-12).log(), by_density)
    log_mass = torch.where(x > 0.999, -functional.softplus(lower), log_mass)
    log_mass = torch.where(x < -0.999, upper - functional.softplus(upper), log_mass)
    return -(log_mass.sum(-2) + logits.log_softmax(-1)).logsumexp(-1)


FORMULAS: dict[str, Callable[..., Any]] = {
    "layer_norm": lambda x, gamma, beta: functional.layer_norm(x, x.shape[-1:], gamma, beta, 1e-6),
    "groups": _by_channel(lambda x, *weights: functional.group_norm(x, 8, *weights)),
    "instances": _by_channel(lambda x, *weights: functional.group_norm(x, x.shape[1], *weights)),
    "logistic": _logistic,
    "grouped_conv": _by_channel(
        lambda x, kernel, bias: functional.conv2d(x, kernel.permute(3, 2, 0, 1), bias, 1, 1, 1, 4)
    ),
    "cross_entropy": lambda labels, hidden, table: functional.cross_entropy(
        hidden @ table.T, labels, reduction="none"
    ),
}

_prepared: list[Callable[[], list[Any]]] = []


def _step(formula: str, arrays: Sequence[Any], *, channels_first: bool) -> Callable[[], list[Any]]:
    def tensor(array: Any) -> Any:
        x = torch.tensor(array)
        if channels_first and x.shape[:3] == arrays[0].shape[:3] and x.ndim == 4:
            x = x.permute(0, 3, 1, 2).contiguous().permute(0, 2, 3, 1)
        return x

    cotangent, *tensors = map(tensor, arrays)
    floats = [x.requires_grad_() for x in tensors if x.is_floating_point()]

    def step() -> list[Any]:
        output = FORMULAS[formula](*tensors)
        return [output.detach(), *torch.autograd.grad(output, floats, cotangent)]

    return step


def _best_seconds(step: Callable[[], Any]) -> float:
    def once() -> float:
        start = time.perf_counter()
        step()
        return time.perf_counter() - start

    return min(once() for _ in range(3))


def prepare(formula: str, arrays: Sequence[Any]) -> list[Any]:
    """Takes the cotangent, inputs and weights, and returns the output and the gradients.

    Images are laid out in whichever of the two ways PyTorch is faster with.
    """
    layouts = (False, True) if arrays[0].ndim == 4 else (False,)
    steps = [_step(formula, arrays, channels_first=layout) for layout in layouts]
    _prepared[:] = [min(steps, key=_best_seconds)]
    return [x.numpy() for x in _prepared[0]()]


def step() -> None:
    _prepared[0]()


def peak_mib() -> float:
    return resident.peak_mib(step)


def rest() -> None:
    """Does nothing, which times the way here and back."""
