"""Estimates the activation memory of a block from its trace."""

import functools
from typing import Any

import jax
import keras

from layers_lib._core.replay import Footprint


def footprint(block: Any, specs: Any) -> tuple[Footprint, Any]:
    """Returns a block's footprint and outputs. These and `specs` are `KerasTensor`s."""

    def forward(values: Any, inputs: Any) -> Any:
        with keras.StatelessScope(zip(block.variables, values, strict=True)):
            return block(inputs, training=True)

    def abstract(x: Any) -> Any:
        return jax.ShapeDtypeStruct(x.shape, x.dtype)

    values, inputs = [*map(abstract, block.variables)], keras.tree.map_structure(abstract, specs)
    trace = jax.make_jaxpr(functools.partial(jax.vjp, forward), return_shape=True)
    traced, (outputs, _) = trace(values, inputs)
    program = traced.jaxpr
    # What the pullback holds follows the outputs.
    held = {id(v): v for v in program.outvars[len(jax.tree.leaves(outputs)) :]}
    weights = set(map(id, program.invars[: len(values)]))
    input_bytes = sum(map(_size, program.invars[len(values) :]))
    kept = max(input_bytes, sum(_size(v) for key, v in held.items() if key not in weights))
    widest = max([input_bytes, *(_size(v) for each in program.eqns for v in each.outvars)])
    outputs = keras.tree.map_structure(lambda y: keras.KerasTensor(y.shape, y.dtype.name), outputs)
    # The backward pass also holds the gradients on both sides of an op.
    return Footprint(input_bytes, kept, kept + 2 * widest), outputs


def _size(variable: Any) -> int:
    return int(variable.aval.size * variable.aval.dtype.itemsize)
