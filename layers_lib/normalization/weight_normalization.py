"""Weight normalization."""

import functools
import math
from typing import Any

import keras
from keras import ops

from layers_lib._backends import backend
from layers_lib._backends.private_keras.attachments import get_mask
from layers_lib._backends.private_keras.calls import (
    autocast_to,
    in_stateless_call,
    in_symbolic_scope,
)
from layers_lib._backends.private_keras.loops import Loop, loops_over_one_batch
from layers_lib._core import ragged
from layers_lib._core.arguments import boolean, real_number
from layers_lib._core.kernel_wrapper import KernelWrapper
from layers_lib._core.kernels import CONVOLUTIONAL_RNNS, Kernel, directions_of
from layers_lib._core.masks import mask_of, with_mask
from layers_lib._core.shapes import is_among
from layers_lib._core.tensors import as_tensor, largest
from layers_lib.normalization._data_init import (
    all_steps,
    only_if_set,
    outside_the_loop,
    pooled_moments,
)

_LEAST_RELATIVE_DEVIATION = 1e-4


@keras.saving.register_keras_serializable(package="layers_lib")
class WeightNorm(KernelWrapper):
    """Splits each unit of a layer's kernels into a direction and a gain, which train apart.

    `kernel = gain * direction / norm(direction)`

    The directions are the kernels that `layer` holds, so its regularizers and constraints act on
    them. Each gain starts as its direction's norm, so wrapping a trained layer changes nothing. A
    direction of zeros has a norm of 1.

    With `data_init`, the first batch in training sets the gains so that each unit's output, before
    any activation, has the standard deviation `init_scale`, and subtracts their means from the
    bias. In a recurrent layer, these outputs are the projections of the inputs. Statistics pool all
    replicas and leave out masked positions. A unit that is constant over the batch, to four digits,
    keeps its gain. A batch that is empty or not finite does not count, and a frozen layer waits.
    Directly inside `TimeDistributed`, the statistics pool all the steps. A layer that Python calls
    several times in one pass is initialized by the first call.

    The weights are a gain for each kernel, then with `data_init` the flag `initialized`, then those
    of `layer`. The flag is saved, so a loaded model is not initialized again.

    Args:
        layer: A Keras dense, convolutional, transposed, depthwise, separable, recurrent or
            bidirectional layer, or a `Conv`, `MaskedConv` or `SRU`. Its dtype policy is the
            wrapper's.
        data_init: Whether to initialize from data. Turn it off around a trained layer.
        init_scale: The standard deviation that `data_init` gives.

    Call arguments:
        inputs: `Float[batch time channels]`, or whatever else `layer` takes. Other keywords are
            passed on.
        mask: `Bool[batch time]`. Passed to `layer`.
        training: Whether `data_init` may happen. Passed to `layer`.

    Returns:
        `Float[batch time filters]`, or whatever else `layer` returns.

    Methods:
        fold: `fold()` returns a plain copy of `layer` that holds the normalized kernels, for
            inference.
        initial_state: `initial_state(batch_size, *, step_shape=None, max_length=None)` starts
            decoding, as in `Conv`.
        step: `step(x, state, *, mask=None)` returns `(y, state)`, through the `step` of `layer`.

    Raises:
        TypeError: If `layer` is none of those.
        ValueError: If it is given another `dtype` than the wrapped layer's.
        ValueError: If `layer` is quantized to integers or has LoRA. Do either after `fold`.
        ValueError: If `init_scale` is not a positive number, or `data_init` is not a boolean.
        ValueError: If `data_init` meets a convolutional recurrent layer.
        ValueError: If `data_init` is due in `stateless_call`, or a `fit` that uses it, which drops
            changes to trainable weights. First call `model(batch, training=True)`.
        ValueError: If `data_init` is due in a loop that hides the other steps: a recurrent cell, a
            map, a `while_loop` within a layer, or a block inside `TimeDistributed`.
        ValueError: In decoding, if `layer` has no `step`.

    Examples:
        >>> x = np.array([[[0.0], [2.0]], [[4.0], [6.0]]])
        >>> WeightNorm(Conv(1, 1, kernel_initializer="ones"))(x)[..., 0]
        [[0.000, 2.000], [4.000, 6.000]]
        >>> WeightNorm(Conv(1, 1, kernel_initializer="ones"))(x, training=True)[..., 0]
        [[-1.3416, -0.4472], [0.4472, 1.3416]]
        >>> real = np.array([[True, True], [False, False]])
        >>> small = WeightNorm(Conv(1, 1, kernel_initializer="ones"), init_scale=0.1)
        >>> small(x, mask=real, training=True)[0, :, 0]
        [-0.1000, 0.1000]

    References:
        Salimans and Kingma, 2016, "Weight Normalization: A Simple Reparameterization to Accelerate
        Training of Deep Neural Networks", arXiv:1602.07868.
    """

    def __init__(
        self, layer: Any, *, data_init: bool = True, init_scale: float = 1.0, **kwargs: Any
    ) -> None:
        super().__init__(layer, **kwargs)
        self.data_init = boolean("data_init", data_init)
        self.init_scale = real_number("init_scale", init_scale)
        if self.init_scale <= 0:
            raise ValueError(f"`init_scale` must be positive. Received: init_scale={init_scale!r}")
        parts = directions_of(layer).values()
        if self.data_init and any(isinstance(p, CONVOLUTIONAL_RNNS) for p in parts):
            raise ValueError(
                "A convolutional recurrent layer cannot be initialized from data. Pass "
                f"`data_init=False`. Received: data_init={data_init!r}, around {layer!r}"
            )

    def build(self, input_shape: Any) -> None:
        super().build(input_shape)
        for kernel in self._kernels():
            gain = self.add_weight(
                name=_gain_name(kernel),
                shape=(math.prod(kernel.unit_shape),),
                initializer=functools.partial(self._initial_gain, kernel),
                autocast=False,
            )
            setattr(self, gain.name, gain)
        if self.data_init:
            self.initialized = self.add_weight(
                name="initialized", shape=(), initializer="zeros", trainable=False, autocast=False
            )

    def _initial_gain(self, kernel: Kernel, shape: Any, dtype: Any) -> Any:
        return ops.cast(ops.reshape(_norms(kernel, self._read(kernel)), shape), dtype)

    def rewritten(self, kernel: Kernel, value: Any, training: bool) -> Any:
        gain = ops.cast(getattr(self, _gain_name(kernel)), value.dtype)
        return value * (ops.reshape(gain, kernel.unit_shape) / _norms(kernel, value))

    def call(self, inputs: Any, mask: Any = None, training: bool = False, **kwargs: Any) -> Any:
        if training and self.data_init and self.trainable and self.layer.trainable:
            if in_stateless_call() and not in_symbolic_scope():
                inputs = self._initialized_before(inputs)
            elif loops := loops_over_one_batch(backend.loops.MAPS, backend.loops.WHILE_LOOP):
                inputs = self._initialize_within(loops, inputs)
            else:
                self._initialize_once(inputs, mask_of(inputs, mask))
        return super().call(inputs, mask, training, **kwargs)

    def _initialized_before(self, inputs: Any) -> Any:
        message = (
            f"{self.name!r} cannot be initialized from data in `stateless_call`, or in `fit` on "
            "JAX, since they drop changes to trainable weights. First call "
            "`model(batch, training=True)`, or pass `data_init=False`. Received: data_init=True"
        )
        return only_if_set(self.initialized, inputs, message)

    def _initialize_within(self, loops: list[Loop], inputs: Any) -> Any:
        """The first step's outputs depend on the statistics of all the steps. Returns `inputs`."""
        called = [self, *(loop.owner for loop in loops)]
        hiding = [loop for loop, own in zip(loops, called, strict=False) if loop.layer is not own]
        if not hiding:
            outermost = loops[-1]
            with outside_the_loop(outermost.inputs):
                self._initialize_once(*all_steps(outermost.inputs, outermost.mask, len(loops)))
        elif not in_symbolic_scope():
            message = (
                f"{self.name!r} cannot be initialized from data inside `{hiding[0].name}`, where "
                "it sees one step of the batch at a time. Give it a `TimeDistributed` of its own, "
                "or first call it outside the loop with `training=True`, on all the steps as one "
                "batch, or pass `data_init=False`. Received: data_init=True"
            )
            return only_if_set(self.initialized, inputs, message)
        return inputs

    def _initialize_once(self, inputs: Any, mask: Any) -> None:
        """Selects and does not branch: an assignment in a traced branch could not be recomputed."""
        ragged.refuse(inputs)
        flag = as_tensor(self.initialized)
        known = backend.tensors.known_value(flag)
        if known:  # On PyTorch, an assignment would spoil the gradient of an earlier call.
            return
        due = ops.equal(flag, 0)
        wanted = due if known is None else True
        kernels, values = self._kernels(), self._values(False)
        x, found = ops.cast(inputs, self.compute_dtype), []
        for index, kernel in enumerate(kernels):
            if kernel.meets_bias:
                direction = self._read(kernel)
                unit = [
                    *values[:index],
                    direction / _norms(kernel, direction),
                    *values[index + 1 :],
                ]
                fixed = list(map(ops.stop_gradient, unit))
                outputs = functools.partial(self._products, fixed, index, x, mask)
                like = ops.zeros(getattr(self, _gain_name(kernel)).shape, direction.dtype)
                count, mean, variance = pooled_moments(wanted, outputs, like)
                due = due & ops.all((count > 0) & ops.isfinite(mean + variance))
                found.append((kernel, mean, ops.sqrt(variance)))
        for kernel, mean, deviation in found:
            self._standardize(kernel, mean, deviation, due)
        self.initialized.assign(ops.where(due, ops.ones_like(flag), flag))

    def _products(self, values: list[Any], index: int, x: Any, mask: Any) -> tuple[Any, Any]:
        """Returns what one kernel makes of `x`, before bias and activation, and its mask."""
        x = ops.stop_gradient(ops.convert_to_tensor(x, sparse=False))
        if values[index].ndim == 2:
            return ops.tensordot(ops.cast(x, values[index].dtype), values[index], 1), mask
        layer = self._stand_in(values)
        bare = {"activation": keras.activations.linear, "activity_regularizer": None}
        vars(layer).update(bare, bias=None, use_bias=False)
        masks_examples = mask is not None and mask.ndim == 1
        y = layer(x if masks_examples else with_mask(x, mask))
        mask = mask if masks_examples else get_mask(y)
        if getattr(layer, "data_format", None) == "channels_first":
            y = ops.moveaxis(y, 1, -1)
        return y, mask

    def _standardize(self, kernel: Kernel, mean: Any, deviation: Any, due: Any) -> None:
        gain, bias = getattr(self, _gain_name(kernel)), getattr(kernel.owner, "bias", None)
        varies = deviation > _LEAST_RELATIVE_DEVIATION * ops.abs(mean)
        scale = ops.where(varies, self.init_scale / deviation, ops.cast(gain, mean.dtype))
        _assign_if(due, gain, scale)
        if bias is not None:
            with autocast_to(None):
                shift = scale * mean
                if len(bias.shape) == 2:  # A GRU's second row goes with its recurrent kernel.
                    shift = ops.stack([shift, ops.zeros_like(shift)])
                _assign_if(due, bias, ops.cast(bias, mean.dtype) - shift)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"data_init": self.data_init, "init_scale": self.init_scale}


def _gain_name(kernel: Kernel) -> str:
    return kernel.prefix + kernel.name.replace("kernel", "gain")


def _norms(kernel: Kernel, value: Any) -> Any:
    """Scales by the largest entry first, so that the squares neither overflow nor vanish."""
    axes = [axis for axis in range(-value.ndim, 0) if not is_among(axis, kernel.unit_axes)]
    top = ops.stop_gradient(largest(ops.abs(value), axes, keepdims=True))
    is_zero, one = top == 0, ops.ones_like(top)
    top = ops.where(is_zero, one, top)
    squares = ops.sum(ops.square(value / top), axes, keepdims=True)
    return top * ops.sqrt(ops.where(is_zero, one, squares))


def _assign_if(due: Any, variable: Any, value: Any) -> None:
    old = as_tensor(variable)
    # A stateless call reads this very tensor back, so it must carry the variable's gradient.
    new = ops.stop_gradient(ops.cast(value, old.dtype)) + (old - ops.stop_gradient(old))
    variable.assign(ops.where(due, new, old))
