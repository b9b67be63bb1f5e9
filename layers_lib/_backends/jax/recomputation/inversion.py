"""The gradient of reversible blocks, from their outputs."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from layers_lib._backends.jax.recomputation.effects import Effects
from layers_lib._backends.jax.recomputation.ordering import after, seeds_after
from layers_lib._backends.private_keras.calls import autocast_to
from layers_lib._core.replay import one_if_recovered


def reversibly(steps: Sequence[Callable[[Any], Any]], x: Any, tolerance: float) -> Any:
    """Runs `a, b = b, a + step(b)` for each step, and keeps only `x` and the last `a` and `b`."""
    a, b = jnp.split(jax.lax.stop_gradient(x), 2, -1)
    effects = [Effects() for _ in steps]
    programs, closures, others = [], [], []
    for step, own in zip(steps, effects, strict=True):
        traced, shapes = jax.make_jaxpr(functools.partial(_run, own, step), return_shape=True)(b)
        programs.append(functools.partial(_evaluated, traced.jaxpr, jax.tree.structure(shapes)))
        closures.append(list(traced.consts))
        (output, left), updates = programs[-1](
            seeds_after(b, jax.lax.stop_gradient(closures[-1])), b
        )
        own.assign([*map(_overwritten, own.variables, updates)])
        a, b = b, a + output
        others.append(left)

    # The rules may be traced later, so they are handed every array that they use.
    @jax.custom_vjp
    def tied(results: Any, x: Any, closures: Any) -> Any:
        return results

    def saving(results: Any, x: Any, closures: Any) -> Any:
        results = tied(results, x, closures)  # So the recovery is differentiable in its turn.
        return results, (results[0], x, closures)

    tied.defvjp(saving, functools.partial(_backward, programs, tolerance))
    y, others = tied((jnp.concatenate([a, b], -1), others), x, closures)
    for own, left in zip(effects, others, strict=True):
        own.finish(left)
    return y


def _run(effects: Effects, step: Callable[[Any], Any], half: Any) -> Any:
    outputs = []
    updates, left = effects.run(lambda: outputs.append(step(half)))
    return (outputs[0], left), updates


def _evaluated(jaxpr: Any, structure: Any, closures: Sequence[Any], half: Any) -> Any:
    return jax.tree.unflatten(structure, jax.core.eval_jaxpr(jaxpr, closures, half))


def _overwritten(variable: Any, new: Any) -> Any:
    """A later step may read `new`, and its gradient then goes to the variable."""
    if not variable.trainable:
        return new
    with autocast_to(None):
        return new + (variable.value - jax.lax.stop_gradient(variable.value))


def _backward(programs: Sequence[Any], tolerance: float, kept: Any, cotangents: Any) -> Any:
    (y, x, closures), (dy, d_others) = kept, cotangents
    (a, b), (da, db), (x1, x2) = (jnp.split(each, 2, -1) for each in (y, dy, x))
    gradients: list[Any] = []
    for index in reversed(range(len(programs))):
        values, half = after(db, (closures[index], a if index else x2))
        (output, _), pull, _ = jax.vjp(programs[index], values, half, has_aux=True)
        d_closures, d_half = pull((db, d_others[index]))
        a, b = b - output, a
        # Left for later, a weight's gradient or the next input would keep activations alive.
        da, db = db, after([a, d_closures], da + d_half)
        gradients.insert(0, d_closures)
    found = jnp.concatenate([da, db], -1), gradients
    if len(programs) > 2:  # Or no recovered input was used.
        factor = one_if_recovered(a - x1, x1 + output, tolerance)
        found = jax.tree.map(
            lambda g: g if g.dtype == jax.dtypes.float0 else g * factor.astype(g.dtype), found
        )
    return None, *found


def coarsest_product() -> str:
    """Returns a dtype with as many digits as the device keeps of a float32 product's factors."""
    if jax.config.jax_default_matmul_precision in ("highest", "float32"):
        return "float32"
    return {"tpu": "bfloat16", "gpu": "float16"}.get(jax.default_backend(), "float32")
