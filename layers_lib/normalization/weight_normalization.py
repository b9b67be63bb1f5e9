"""Weight normalization."""

import functools
from typing import Any

import keras
import tensorflow as tf

from layers_lib import _arguments, _private, _ragged
from layers_lib._kernels import finding
from layers_lib._kernels.finding import Kernel
from layers_lib._kernels.wrapper import KernelWrapper
from layers_lib._private.loops import Loop, loops_over_one_batch
from layers_lib._wrapping import mask_of, with_mask
from layers_lib.normalization._data_init import all_steps, outside_the_loop, pooled_moments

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
        initial_state: `initial_state(batch_size, *, step_shape=None)` starts decoding, as in
            `Conv`.
        step: `step(x, state, *, mask=None)` returns `(y, state)`, through the `step` of `layer`.

    Raises:
        TypeError: If `layer` is none of those.
        ValueError: If it is given another `dtype` than the wrapped layer's.
        ValueError: If `layer` is quantized to integers or has LoRA. Do either after `fold`.
        ValueError: If `init_scale` is not a positive number, or `data_init` is not a boolean.
        ValueError: If `data_init` meets a convolutional recurrent layer.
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
        self.data_init = _arguments.boolean("data_init", data_init)
        self.init_scale = _arguments.real_number("init_scale", init_scale)
        if self.init_scale <= 0:
            raise ValueError(f"`init_scale` must be positive. Received: init_scale={init_scale!r}")
        parts = finding.directions_of(layer).values()
        if self.data_init and any(isinstance(p, finding.CONVOLUTIONAL_RNNS) for p in parts):
            raise ValueError(
                "A convolutional recurrent layer cannot be initialized from data. Pass "
                f"`data_init=False`. Received: data_init={data_init!r}, around {layer!r}"
            )

    def build(self, input_shape: Any) -> None:
        super().build(input_shape)
        for kernel in self._kernels():
            gain = self.add_weight(
                name=_gain_name(kernel),
                shape=(tf.TensorShape(kernel.unit_shape).num_elements(),),
                initializer=functools.partial(self._initial_gain, kernel),
                autocast=False,
            )
            setattr(self, gain.name, gain)
        if self.data_init:
            self.initialized = self.add_weight(
                name="initialized", shape=(), initializer="zeros", trainable=False, autocast=False
            )

    def _initial_gain(self, kernel: Kernel, shape: Any, dtype: Any) -> Any:
        return tf.cast(tf.reshape(_norms(kernel, self._read(kernel)), shape), dtype)

    def rewritten(self, kernel: Kernel, value: Any, training: bool) -> Any:
        gain = tf.cast(getattr(self, _gain_name(kernel)), value.dtype)
        return value * (tf.reshape(gain, kernel.unit_shape) / _norms(kernel, value))

    def call(self, inputs: Any, mask: Any = None, training: bool = False, **kwargs: Any) -> Any:
        if training and self.data_init and self.trainable and self.layer.trainable:
            if loops := loops_over_one_batch():
                self._initialize_within(loops)
            else:
                self._initialize_once(inputs, mask_of(inputs, mask))
        return super().call(inputs, mask, training, **kwargs)

    def _initialize_within(self, loops: list[Loop]) -> None:
        """The first step's outputs depend on the statistics of all the steps."""
        called = [self, *(loop.owner for loop in loops)]
        hiding = [loop for loop, own in zip(loops, called, strict=False) if loop.layer is not own]
        if not hiding:
            outermost = loops[-1]
            with outside_the_loop(outermost.inputs):
                self._initialize_once(*all_steps(outermost.inputs, outermost.mask, len(loops)))
        elif not _private.in_symbolic_scope() and not self._is_initialized():
            raise ValueError(
                f"{self.name!r} cannot be initialized from data inside `{hiding[0].name}`, where "
                "it sees one step of the batch at a time. Give it a `TimeDistributed` of its own, "
                "or first call it outside the loop with `training=True`, on all the steps as one "
                "batch, or pass `data_init=False`. Received: data_init=True"
            )

    def _is_initialized(self) -> bool:
        with tf.init_scope():
            return bool(_private.backing_variable(self.initialized).numpy())

    def _initialize_once(self, inputs: Any, mask: Any) -> None:
        """Selects and does not branch: an assignment inside `tf.cond` could not be recomputed."""
        _ragged.refuse(inputs)
        flag = tf.convert_to_tensor(self.initialized)
        due = wanted = tf.equal(flag, 0)
        kernels, values = self._kernels(), self._values(False)
        x, found = tf.cast(inputs, self.compute_dtype), []
        x = tf.nest.map_structure(tf.stop_gradient, x, expand_composites=True)
        for index, kernel in enumerate(kernels):
            if kernel.meets_bias:
                direction = self._read(kernel)
                unit = [
                    *values[:index],
                    direction / _norms(kernel, direction),
                    *values[index + 1 :],
                ]
                fixed = list(map(tf.stop_gradient, unit))
                outputs = functools.partial(self._products, fixed, index, x, mask)
                like = tf.zeros(getattr(self, _gain_name(kernel)).shape, direction.dtype)
                count, mean, variance = pooled_moments(wanted, outputs, like)
                due &= tf.reduce_all((count > 0) & tf.math.is_finite(mean + variance))
                found.append((kernel, mean, tf.sqrt(variance)))
        for kernel, mean, deviation in found:
            self._standardize(kernel, mean, deviation, due)
        self.initialized.assign(tf.where(due, tf.ones_like(flag), flag))

    def _products(self, values: list[Any], index: int, x: Any, mask: Any) -> tuple[Any, Any]:
        """Returns what one kernel makes of `x`, before bias and activation, and its mask."""
        x = tf.sparse.to_dense(x) if isinstance(x, tf.SparseTensor) else x
        if values[index].shape.rank == 2:
            return tf.tensordot(tf.cast(x, values[index].dtype), values[index], 1), mask
        layer = self._stand_in(values)
        bare = {"activation": keras.activations.linear, "activity_regularizer": None}
        vars(layer).update(bare, bias=None, use_bias=False)
        masks_examples = mask is not None and mask.shape.rank == 1
        y = layer(x if masks_examples else with_mask(x, mask))
        mask = mask if masks_examples else _private.get_mask(y)
        if getattr(layer, "data_format", None) == "channels_first":
            y = keras.ops.moveaxis(y, 1, -1)
        return y, mask

    def _standardize(self, kernel: Kernel, mean: Any, deviation: Any, due: Any) -> None:
        gain, bias = getattr(self, _gain_name(kernel)), getattr(kernel.owner, "bias", None)
        varies = deviation > _LEAST_RELATIVE_DEVIATION * tf.abs(mean)
        scale = tf.where(varies, self.init_scale / deviation, tf.cast(gain, mean.dtype))
        _assign_if(due, gain, scale)
        if bias is not None:
            with _private.autocast_to(None):
                shift = scale * mean
                if len(bias.shape) == 2:  # A GRU's second row goes with its recurrent kernel.
                    shift = tf.stack([shift, tf.zeros_like(shift)])
                _assign_if(due, bias, tf.cast(bias, mean.dtype) - shift)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"data_init": self.data_init, "init_scale": self.init_scale}


def _gain_name(kernel: Kernel) -> str:
    return kernel.prefix + kernel.name.replace("kernel", "gain")


def _norms(kernel: Kernel, value: Any) -> Any:
    """Scales by the largest entry first, so that the squares neither overflow nor vanish."""
    axes = [axis for axis in range(-value.shape.rank, 0) if axis not in kernel.unit_axes]
    largest = tf.stop_gradient(tf.reduce_max(tf.abs(value), axes, keepdims=True))
    is_zero, one = largest == 0, tf.ones_like(largest)
    largest = tf.where(is_zero, one, largest)
    squares = tf.reduce_sum(tf.square(value / largest), axes, keepdims=True)
    return largest * tf.sqrt(tf.where(is_zero, one, squares))


def _assign_if(due: Any, variable: Any, value: Any) -> None:
    old = tf.convert_to_tensor(variable)
    # A stateless call reads this very tensor back, so it must carry the variable's gradient.
    new = tf.stop_gradient(tf.cast(value, old.dtype)) + (old - tf.stop_gradient(old))
    variable.assign(tf.where(due, new, old))
