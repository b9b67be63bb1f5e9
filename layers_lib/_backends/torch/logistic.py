"""The logistic mixture's likelihood with its derived gradient.

PyTorch does not fuse ops, so this is the plain kernel's arithmetic in as few passes as possible: in
place, and with no `where`, which takes ten times as long as a product.
"""

import math
from collections.abc import Callable
from typing import Any

import keras
import torch

from layers_lib._backends.torch.gradients import expects_backward, needs_the_formula, vjp

_BLOCK_ELEMENTS = 2**21
_SLABS = 32  # A block is cut into this many parts, so that each thread keeps to its own.


def scores(plain: Callable[..., Any], kernel: Any, parameters: Any, level: Any) -> Any:
    if not expects_backward([parameters]):
        return plain(kernel, parameters, level)
    return _Scores.apply(kernel, parameters, level)


class _Scores(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: Any, parameters: Any, level: Any) -> Any:
        losses, jacobian = _losses_and_jacobian(kernel, parameters, level)
        ctx.kernel, ctx.is_spent = kernel, False
        ctx.save_for_backward(parameters, level, jacobian)
        return losses

    @staticmethod
    def backward(ctx: Any, d_loss: Any) -> tuple[None, Any, None]:
        parameters, level, jacobian = ctx.saved_tensors
        with keras.device(str(d_loss.device)):
            if needs_the_formula(d_loss):
                _, pull = vjp(lambda x: ctx.kernel.score(x, level)[0], parameters)
                return None, pull(d_loss)[0], None
            if ctx.is_spent:
                _, jacobian = _losses_and_jacobian(ctx.kernel, parameters, level)
        # The Jacobian becomes the gradient. Through `data`, a later pass can still unpack it.
        ctx.is_spent = True
        return None, jacobian.data.mul_(d_loss[:, None]), None


def _losses_and_jacobian(kernel: Any, parameters: Any, level: Any) -> tuple[Any, Any]:
    (count, depth), wide = parameters.shape, getattr(torch, kernel.wide)
    places = kernel.places(level)
    # On a CPU, a block's loss and gradient are found while it is in the cache.
    blocks = 1 + (parameters.numel() // _BLOCK_ELEMENTS if parameters.is_cpu else 0)
    size = (count // blocks // _SLABS + 1) * _SLABS
    losses, jacobian = places[0].new_empty(count), places[0].new_empty(count, depth)
    for start in range(0, count, size):
        part = slice(start, start + size)
        rows, coarse, fine = (_in_slabs(x[part].to(wide)) for x in (parameters, *places))
        found = _loss_leaving_its_gradient(kernel, rows, coarse[:, :, None], fine[:, :, None])
        losses[part], jacobian[part] = found.ravel(), _transposed(rows).flatten(0, 1)
    return losses, jacobian


def _in_slabs(matrix: Any) -> Any:
    """Copies `[positions, depth]` into `[slabs, depth, positions of a slab]`."""
    return _transposed(matrix.unflatten(0, (math.gcd(len(matrix), _SLABS), -1)))


def _transposed(stack: Any) -> Any:
    """On a CPU, a shuffle of channels is the one op that transposes with vector instructions."""
    count, rows, columns = stack.shape
    if not stack.is_cpu:
        return stack.mT.clone(memory_format=torch.contiguous_format)
    pixels = stack.reshape(1, count, 1, -1).permute(0, 3, 1, 2)
    return torch.native_channel_shuffle(pixels, rows).permute(0, 2, 3, 1).view(count, columns, rows)


def _tanh_(x: Any) -> Any:
    """As exact as `tanh_`, which takes twice as long."""
    growth = x.clamp_(max=20).mul_(2).expm1_()
    return growth.div_(growth + 2)


def _loss_leaving_its_gradient(kernel: Any, rows: Any, coarse: Any, fine: Any) -> Any:
    """Replaces the logits, means, log-scales and coefficients in `rows` by the loss's slopes.

    Tensors are `[slabs, channels, components, positions]`.
    """
    channels, half_bin, (least, most) = coarse.shape[1], 1 / kernel.top, kernel.radii
    pairs = [(c, earlier) for c in range(channels) for earlier in range(c)]
    groups = kernel.split(rows.transpose(0, 1), channels)
    logits, means, log_scales, coefficients = (group.movedim(-2, 0) for group in groups)
    x = coarse + fine
    past_top, past_bottom = ((coarse == end).to(x.dtype) * kernel.far for end in (1, -1))
    widening = past_top + past_bottom

    distance = coarse - means
    _tanh_(coefficients)
    for pair, (c, earlier) in enumerate(pairs):
        distance[:, c].addcmul_(coefficients[:, pair], x[:, earlier], value=-1)
    is_free = torch.ge(log_scales, kernel.floor, out=torch.empty_like(means))
    inverse = log_scales.clamp_(min=kernel.floor).neg().exp_()
    a = (distance + (fine + half_bin)).mul_(inverse)
    b = distance.add_(fine - half_bin).mul_(inverse)
    minus_a, plus_b = -past_top - a, b - past_bottom
    above, below = minus_a.sigmoid(), plus_b.sigmoid()
    diameter = torch.add(widening, inverse, alpha=2 * half_bin).clamp_(2 * least, 2 * most)
    growth = diameter.expm1()
    # The greater of each edge's two sigmoids, and the bin's factor, `1 - exp(-diameter)`.
    bounded = (1 - above).clamp_(min=above).mul_((1 - below).clamp_(min=below))
    log_mass = bounded.mul_(growth).div_(growth + 1).log_()
    too_wide = log_scales.sub_(widening + math.log(half_bin / least))
    outside = minus_a.clamp_(min=plus_b).relu_()  # The mean is past one edge at most.
    log_mass.sub_(outside).sub_(too_wide.relu_())

    joint = log_mass.sum(1).add_(logits.sub_(logits.amax(1, True)))
    peak = joint.amax(1, True)
    prior, posterior = logits.exp_(), joint.sub_(peak).exp_()
    prior_total, posterior_total = prior.sum(1, True), posterior.sum(1, True)
    share = posterior.div_(posterior_total)
    prior.div_(prior_total).sub_(share)
    torch.sub(above, below, out=means).mul_(inverse).mul_(share[:, None])
    torch.div(diameter, growth, out=log_scales).addcmul_(above, a).addcmul_(below, b, value=-1)
    log_scales.mul_(is_free).mul_(share[:, None])
    coefficients.mul_(coefficients).sub_(1)
    for pair, (c, earlier) in enumerate(pairs):
        coefficients[:, pair].mul_(means[:, c]).mul_(-x[:, earlier])
    return (prior_total / posterior_total).log_().sub_(peak)
