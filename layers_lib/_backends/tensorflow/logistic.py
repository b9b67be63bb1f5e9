"""The logistic mixture's likelihood with its derived gradient, through XLA on a CPU."""

import dataclasses
from typing import Any

import tensorflow as tf

from layers_lib._backends.tensorflow import blockwise, derived, private

_BLOCK_ELEMENTS = 2**18
_FEWEST_ELEMENTS_IN_BLOCKS = 2**20  # Within XLA.


def scores(kernel: Any, parameters: Any, level: Any) -> Any:
    kernel = dataclasses.replace(kernel, on_cpu=blockwise.is_cpu_host())
    if kernel.on_cpu:  # An accelerator moves fewer bytes if they are transposed before the cast.
        parameters = tf.cast(parameters, kernel.wide)

    def tuned(parameters: Any) -> tuple[Any, derived.Backward]:
        rows = [parameters, level]
        # A size that is unknown here may depend on data, and XLA cannot loop over that.
        is_large = (parameters.shape.num_elements() or 0) >= _FEWEST_ELEMENTS_IN_BLOCKS
        if blockwise.can_help():
            (loss, jacobian), _ = blockwise.run(kernel, rows, [], _BLOCK_ELEMENTS)
        elif is_large and kernel.on_cpu and private.in_xla_context():
            loss, jacobian = blockwise.run_within_xla(kernel, rows, _BLOCK_ELEMENTS)
        else:
            loss, backward = kernel.score(parameters, level)
            return loss, lambda d_loss: [backward(d_loss)]
        return tf.reshape(loss, [-1]), lambda d_loss: [jacobian * d_loss[:, None]]

    def plain(level: Any, parameters: Any) -> Any:
        return kernel.score(parameters, level)[0]

    return derived.with_derived_gradient(plain, tuned, parameters, constants=[level])
