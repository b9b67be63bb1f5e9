"""The logistic mixture's likelihood with its derived gradient.

PyTorch does not fuse ops, so this is the plain kernel's arithmetic in as few passes as possible: in
place, and with no `where`, which takes ten times as long as a product.
"""

import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import torch

from layers_lib._backends.torch.gradients import can_be_custom

_BLOCK_ELEMENTS = 2**20


def scores(plain: Callable[..., Any], kernel: Any, parameters: Any, level: Any) -> Any:
    is_trained = parameters.requires_grad and torch.is_grad_enabled()
    if not (is_trained and can_be_custom([parameters])):
        return plain(kernel, parameters, level)
    return _Scores.apply(kernel, parameters, level)


class _Scores(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: Any, parameters: Any, level: Any) -> Any:
        (count, depth), wide = parameters.shape, getattr(torch, kernel.wide)
        groups = kernel.columns(depth, level.shape[1])
        order = torch.tensor(np.concatenate([*map(np.ravel, groups)]), device=level.device).long()
        coarse, fine = (x.T[:, None].contiguous() for x in kernel.places(level))
        # On a CPU, a block's loss and gradient are found while it is in the cache.
        size = max(_BLOCK_ELEMENTS // depth if parameters.is_cpu else count, 1)
        losses, jacobians = [], []
        for block in zip(
            parameters.split(size), *(x.split(size, 2) for x in (coarse, fine)), strict=True
        ):
            rows = block[0].T[order].to(wide)  # Four times as fast as `contiguous` on a matrix.
            losses.append(_loss_leaving_its_gradient(kernel, rows, *block[1:]))
            jacobians.append(rows)
        ctx.kernel = kernel
        ctx.save_for_backward(parameters, level, order.argsort(), *jacobians)
        return torch.cat(losses)

    @staticmethod
    def backward(ctx: Any, d_loss: Any) -> tuple[None, Any, None]:
        parameters, level, places, *jacobians = ctx.saved_tensors
        if torch.is_grad_enabled():  # A higher order differentiates the plain formula.
            with keras.device(str(d_loss.device)):
                loss = ctx.kernel.score(parameters, level)[0]
            return None, torch.autograd.grad(loss, parameters, d_loss, create_graph=True)[0], None
        gradient, sizes = d_loss.new_empty(parameters.shape), [x.shape[1] for x in jacobians]
        for rows, factor, part in zip(
            jacobians, d_loss.split(sizes), gradient.split(sizes), strict=True
        ):
            torch.mul(rows.index_select(0, places).T, factor[:, None], out=part)
        return None, gradient, None


def _loss_leaving_its_gradient(kernel: Any, rows: Any, coarse: Any, fine: Any) -> Any:
    """Replaces the logits, means, log-scales and coefficients in `rows` by the loss's slopes."""
    channels, half_bin, (least, most) = len(coarse), 1 / kernel.top, kernel.radii
    pairs = [(c, earlier) for c in range(channels) for earlier in range(c)]
    counts = [1, channels, channels, len(pairs)]
    parts = rows.unflatten(0, [sum(counts), len(rows) // sum(counts)]).split(counts)
    (logits,), means, log_scales, coefficients = parts
    x = coarse + fine
    past_top, past_bottom = ((coarse == end).to(x.dtype) * kernel.far for end in (1, -1))
    widening = past_top + past_bottom

    distance = coarse - means
    for coefficient, (c, earlier) in zip(coefficients.tanh_(), pairs, strict=True):
        distance[c].addcmul_(coefficient, x[earlier], value=-1)
    is_free = torch.ge(log_scales, kernel.floor, out=torch.empty_like(means))
    inverse = log_scales.clamp_(min=kernel.floor).neg().exp_()
    a = (distance + (fine + half_bin)).mul_(inverse)
    b = distance.add_(fine - half_bin).mul_(inverse)
    minus_a, plus_b = -past_top - a, b - past_bottom
    above, below = minus_a.sigmoid(), plus_b.sigmoid()
    diameter = torch.add(widening, inverse, alpha=2 * half_bin).clamp_(2 * least, 2 * most)
    growth = diameter.expm1()
    # The greater of each edge's two sigmoids, and the bin's factor, `1 - exp(-diameter)`.
    bounded = (above - 0.5).abs_().add_(0.5).mul_((below - 0.5).abs_().add_(0.5))
    log_mass = bounded.mul_(growth).div_(growth + 1).log_()
    too_wide = log_scales.sub_(widening + math.log(half_bin / least))
    log_mass.sub_(minus_a.relu_()).sub_(plus_b.relu_()).sub_(too_wide.relu_())

    joint = log_mass.sum(0).add_(logits.sub_(logits.amax(0)))
    peak = joint.amax(0)
    prior, posterior = logits.exp_(), joint.sub_(peak).exp_()
    prior_total, posterior_total = prior.sum(0), posterior.sum(0)
    share = posterior.div_(posterior_total)
    prior.div_(prior_total).sub_(share)
    torch.sub(above, below, out=means).mul_(inverse).mul_(share)
    torch.div(diameter, growth, out=log_scales).addcmul_(above, a).addcmul_(below, b, value=-1)
    log_scales.mul_(is_free).mul_(share)
    for slope, (c, earlier) in zip(coefficients.square_().sub_(1), pairs, strict=True):
        slope.mul_(means[c]).mul_(-x[earlier])
    return (prior_total / posterior_total).log_().sub_(peak)
