"""One call of a block, whose gradient runs its trace again."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import keras

from layers_lib._backends.jax.recomputation.effects import Effects
from layers_lib._backends.jax.recomputation.ordering import after, is_differentiable, seeds_after
from layers_lib._backends.private_keras.calls import in_symbolic_scope
from layers_lib._backends.private_keras.lookup import Module

_partial_eval = Module("jax.interpreters.partial_eval")
_suspended = contextvars.ContextVar("suspended", default=False)


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Makes blocks run as they are."""
    token = _suspended.set(True)
    try:
        yield
    finally:
        _suspended.reset(token)


def needs_no_gradient() -> bool:
    """Whether a block called now will never be differentiated, and so can simply run."""
    return in_symbolic_scope() or _suspended.get() or jax.core.trace_ctx.is_top_level()


def call_recomputed(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Returns `fn(*args, **kwargs)`. The trace closes over its arguments, as over its weights."""
    if needs_no_gradient():
        return fn(*args, **kwargs)
    effects = Effects()
    traced = jax.make_jaxpr(lambda: effects.run(lambda: fn(*args, **kwargs)))()
    arguments = keras.tree.flatten((args, kwargs))
    results = _recomputed(traced.jaxpr, seeds_after(arguments, traced.consts))
    updates, left = results[: len(effects.variables)], results[len(effects.variables) :]
    effects.assign(updates)
    return effects.finish(left)


def _recomputed(program: Any, closures: list[Any]) -> list[Any]:
    run = functools.partial(jax.core.eval_jaxpr, program)

    def saving(primals: Sequence[Any]) -> tuple[Any, Any]:
        values = [each.value for each in primals]
        # `None` and `()` are not arrays, so the backward pass can branch on them.
        return run(values), (values, [() if each.perturbed else None for each in primals])

    def backward(kept: Any, cotangents: Sequence[Any]) -> tuple[list[Any]]:
        values, marks = kept
        # An unused result gets no gradient of zeros, which an infinite slope would turn to NaN.
        used = {i: d for i, d in enumerate(cotangents) if is_differentiable(d)}
        copies = dict(enumerate(after(used, values)))

        def again(sources: dict[int, Any]) -> dict[int, Any]:
            results = run(list((copies | sources).values()))
            return {index: results[index] for index in used}

        sources = {i: x for i, x in copies.items() if marks[i] is not None and is_differentiable(x)}
        (gradients,) = jax.vjp(again, sources)[1](used)
        return ([gradients.get(index) for index in copies],)

    custom = jax.custom_vjp(lambda values: run(values))
    custom.defvjp(saving, backward, symbolic_zeros=True)
    results = list(custom(closures))
    is_fixed = [not is_differentiable(x) for x in results]
    if not any(is_fixed):
        return results
    # As in the plain block, seeds and masks must not be tied to the gradient that is being taken.
    part, _ = _partial_eval.dce_jaxpr(program, is_fixed, instantiate=True)
    fixed = iter(jax.core.eval_jaxpr(part, jax.lax.stop_gradient(closures)))
    return [next(fixed) if flag else x for x, flag in zip(results, is_fixed, strict=True)]
