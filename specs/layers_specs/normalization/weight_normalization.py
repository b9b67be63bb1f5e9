"""The spec of weight normalization."""

import dataclasses
import functools
from dataclasses import KW_ONLY
from typing import Any

import numpy as np

from layers_specs import Array, Kit, Result, Shape, Weight, Weights, choice, spec
from layers_specs._declare.kit import Situations
from layers_specs._kernels import inner_weights, refusals, run_with
from layers_specs.convolution._shared import Decoder
from layers_specs.convolution.conv import Conv

_CAUSAL = (
    Conv(3, 2, padding="causal", activation="tanh"),
    Conv(2, 2, padding="causal", separable=True),
)


def _lengths(kernel: str, weights: Weights) -> Array:
    """Each unit's length. A depthwise kernel of `Conv` has its units on the axis before last."""
    direction = weights[f"layer/{kernel}"]
    units = direction.shape[-2 if kernel == "depthwise_kernel" else -1]
    return np.asarray(np.linalg.norm(direction.reshape(-1, units), axis=0))


def _gain(kernel: str) -> str:
    return kernel.replace("kernel", "gain")


def _initialize_in_a_nested_loop(WeightNorm: Any, Residual: Any, kit: Kit) -> None:
    layer = kit.layers.TimeDistributed(Residual(WeightNorm(kit.layers.Dense(1))))
    layer(np.ones((2, 3, 1)), training=True)


def _initialize_statelessly(WeightNorm: Any, kit: Kit) -> None:
    layer, x = WeightNorm(kit.layers.Dense(1)), kit.tensor([[1.0], [2.0]])
    layer(x)
    layer.stateless_call(layer.trainable_variables, layer.non_trainable_variables, x, training=True)


def _initialize_from_all_steps(WeightNorm: Any, Conv: Any, kit: Kit) -> None:
    layer = kit.layers.TimeDistributed(WeightNorm(Conv(1, 1)))
    outputs = layer(np.arange(6.0).reshape(2, 3, 1, 1), training=True)
    np.testing.assert_allclose(kit.ops.convert_to_numpy(outputs).std(), 1, 1e-5)


@spec(
    cases={
        "layer": choice(Conv(2, 3), *_CAUSAL, Conv(4, 2, use_bias=False, kernel_regularizer="l2")),
        "data_init": choice(True, False),
        "init_scale": choice(1.0, 0.1),
    },
    raises={
        **refusals(),
        "`init_scale` is not": [{"init_scale": 0}, {"init_scale": "1"}, {"data_init": "no"}],
        "a convolutional recurrent": lambda WeightNorm, kit: WeightNorm(
            kit.layers.ConvLSTM1D(1, 1)
        ),
        "is due in `stateless_call`": _initialize_statelessly,
        "is due in a loop": [
            _initialize_in_a_nested_loop,
            Situations("a first training call in a loop"),
        ],
    },
    accepts={"the statistics pool all the steps": _initialize_from_all_steps},
    causal=lambda layer: layer in _CAUSAL,
)
class WeightNorm(Decoder):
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

    layer: Any
    _: KW_ONLY
    data_init: bool = True
    init_scale: float = 1.0

    def _kernels(self) -> list[str]:
        return ["depthwise_kernel", "pointwise_kernel"] if self.layer.separable else ["kernel"]

    def weights(self, input_shape: Shape) -> list[Weight]:
        inner = inner_weights(self.layer, input_shape)
        ones = {weight.name: np.ones(weight.shape) for weight in inner}
        gains = [
            Weight(_gain(name), _lengths(name, ones).shape, functools.partial(_lengths, name))
            for name in self._kernels()
        ]
        flag = Weight("initialized", (), "zeros", trainable=False, positive=True)
        return [*gains, *([flag] if self.data_init else []), *inner]

    def _run(self, layer: Any, inputs: Array, weights: Weights, mask: Array | None) -> Result:
        kernels = {}
        for name in self._kernels():
            factors = weights[_gain(name)] / _lengths(name, weights)
            factors = factors[:, None] if name == "depthwise_kernel" else factors
            kernels[name] = weights[f"layer/{name}"] * factors
        return run_with(layer, weights, kernels, inputs, mask)

    def _from_data(self, inputs: Array, weights: Weights, mask: Array | None) -> Weights:
        gain = _gain(self._kernels()[-1])
        linear = dataclasses.replace(self.layer, activation=None)
        bare = {**weights, gain: np.ones_like(weights[gain]), "layer/bias": np.zeros(())}
        result = self._run(linear, inputs, bare, mask)
        real = np.ones(result.outputs.shape[:-1], bool) if mask is None else result.mask
        mean, deviation = result.outputs[real].mean(0), result.outputs[real].std(0)
        varies = deviation > 1e-4 * abs(mean)
        new_gain = np.where(varies, self.init_scale / np.where(varies, deviation, 1), weights[gain])
        state = {gain: new_gain, "initialized": np.ones(())}
        if "layer/bias" in weights:
            state["layer/bias"] = weights["layer/bias"] - new_gain * mean
        return state

    def call(self, inputs: Array, weights: Weights, mask: Array | None, training: bool) -> Result:
        is_due = training and self.data_init and not weights["initialized"]
        state = self._from_data(inputs, weights, mask) if is_due else {}
        result = self._run(self.layer, inputs, {**weights, **state}, mask)
        return Result(result.outputs, state=state, mask=result.mask)
