"""Gradients of one's own, and taking gradients. TensorFlow's file says what each is for."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import torch
from torch.autograd import forward_ad

from layers_lib._backends.torch.tensors import alias, is_batched, is_transformed

unrecorded = torch.no_grad
is_tracing = torch.compiler.is_compiling


class _Scaled(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Any, forward: Any, backward: Any) -> Any:
        return x * forward

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.save_for_backward(inputs[2])
        ctx.save_for_forward(inputs[2])

    @staticmethod
    def backward(ctx: Any, upstream: Any) -> tuple[Any, None, None]:
        return upstream * ctx.saved_tensors[0], None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Any, *others: Any) -> Any:
        return tangent * ctx.saved_tensors[0]


scaled = _Scaled.apply


def can_be_custom(tensors: Sequence[Any]) -> bool:
    """Whether a plain backward pass is all that will be asked for."""
    has_tangent = any(forward_ad.unpack_dual(x).tangent is not None for x in tensors)
    return not (has_tangent or is_transformed())


def expects_backward(tensors: Sequence[Any]) -> bool:
    """Whether a plain backward pass is being recorded, for which the forward one may work ahead."""
    is_recorded = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    return is_recorded and can_be_custom(tensors)


def needs_the_formula(cotangent: Any) -> bool:
    """Whether this backward pass is differentiated or batched, so that such work is of no use."""
    return torch.is_grad_enabled() or is_batched(cotangent)


class _Custom(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: Any, backward: Any, constants: Any, *tensors: Any) -> Any:
        output, saved = forward(tensors, constants)
        ctx.rule, ctx.counts = backward, (len(tensors), len(tensors) + len(constants))
        ctx.save_for_backward(*tensors, *constants, *saved)
        return output

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, d_output: Any) -> tuple[Any, ...]:
        kept, (first, second) = ctx.saved_tensors, ctx.counts
        with keras.device(str(d_output.device)):  # A GPU's backward pass has its own thread.
            found = ctx.rule(kept[:first], kept[first:second], kept[second:], d_output)
        return None, None, None, *found


@torch.compiler.disable  # Compiled, a loop over chunks would keep them all.
def with_gradient(
    forward: Callable[..., tuple[Any, Sequence[Any]]],
    backward: Callable[..., Sequence[Any]],
    tensors: Sequence[Any],
    constants: Sequence[Any],
) -> Any:
    if not can_be_custom(tensors):
        return forward(tensors, constants)[0]
    # The backward pass would not be under it, and must see the same numbers.
    with (
        torch.autocast(tensors[0].device.type, enabled=False)
        if not tensors[0].is_meta
        else contextlib.nullcontext()
    ):
        return _Custom.apply(forward, backward, constants, *tensors)


@torch.compiler.disable  # Or it would count as transformed.
def with_early_gradient(
    plain: Callable[..., Any],
    forward: Callable[..., tuple[Any, Sequence[Any]]],
    backward: Callable[..., Sequence[Any]],
    tensors: Sequence[Any],
    constants: Sequence[Any],
) -> Any:
    def either(given: Any, fixed: Any, saved: Any, d_output: Any) -> Sequence[Any]:
        if needs_the_formula(d_output):
            return vjp(lambda *inputs: plain(inputs, fixed), *given)[1](d_output)
        return backward(given, fixed, saved, d_output)

    if expects_backward(tensors):
        return with_gradient(forward, either, tensors, constants)
    return plain(tensors, constants)


def vjp(function: Callable[..., Any], *inputs: Any) -> tuple[Any, Callable[[Any], Sequence[Any]]]:
    if is_transformed():
        output, pull = torch.func.vjp(function, *inputs)[:2]
        return output, pull
    is_higher_order = torch.is_grad_enabled()
    with torch.enable_grad():
        sources = [
            x if is_higher_order and x.requires_grad else x.detach().requires_grad_()
            for x in inputs
        ]
        output = function(*sources)
    pull = functools.partial(torch.autograd.grad, output, sources, create_graph=is_higher_order)
    return output, pull


def tapped(x: Any, report: Callable[[Any], None]) -> Any:
    copy = alias(x)
    if copy.requires_grad:
        copy.register_hook(report)
    return copy


def eager_pullback(
    run: Callable[[Sequence[Any]], Sequence[Any]], weights: Sequence[Any], inputs: Sequence[Any]
) -> Callable[[], Sequence[Any]]:
    inputs = [x.detach().requires_grad_() for x in inputs]
    with torch.enable_grad():
        total = sum(target.sum() for target in run(inputs))

    def gradients() -> Sequence[Any]:
        if not getattr(total, "requires_grad", False):
            return [None] * len(weights)
        sources = [*(weight.value for weight in weights), *inputs]
        return torch.autograd.grad(total, sources, allow_unused=True)[: len(weights)]

    return gradients


def entries_of(value: Any) -> list[Any]:
    if not isinstance(value, torch.Tensor):
        return []
    return [value.coalesce().values() if value.is_sparse else value]
