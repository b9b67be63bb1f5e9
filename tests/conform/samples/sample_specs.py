"""Specs of the kinds that the library's core lacks, written as a user would write them."""

import numpy as np

from layers_specs import Layer, Result, Weight, choice, spec


@spec(target="plain_layers:RunningMean", causal=True, cases={"time": choice(1, 3, 6)})
class RunningMean(Layer):
    """Averages each step with all the real steps before it.

    Call arguments:
        inputs: `Float[batch time depth]`.
        mask: `Bool[batch time]`. Masked steps are left out.

    Returns:
        `Float[batch time depth]`.
    """

    def call(self, inputs, mask):
        real = np.ones(inputs.shape[:2], bool) if mask is None else mask
        sums = np.where(real[..., None], inputs, 0).cumsum(1)
        return np.where(real[..., None], sums / real.cumsum(1)[..., None], 0)


@spec(target="plain_layers:Center", cases={"momentum": choice(0.9, 0.25)})
class Center(Layer):
    """Subtracts the batch's mean in training, and its moving average at inference.

    Args:
        momentum: The share of the moving average that one training call keeps.

    Call arguments:
        inputs: `Float[batch depth]`.
        training: Whether to use and record the batch's mean.

    Returns:
        `Float[batch depth]`.
    """

    momentum: float = 0.9

    def weights(self, input_shape):
        return [Weight("average", input_shape[1:], "zeros", trainable=False)]

    def call(self, inputs, weights, training):
        if not training:
            return inputs - weights["average"]
        average = self.momentum * weights["average"] + (1 - self.momentum) * inputs.mean(0)
        return Result(inputs - inputs.mean(0), state={"average": average})


@spec(target="plain_layers:two_layer_loss")
def two_layer_loss(x, w1, b1, w2, b2, t):
    """The squared error of a network with one linear hidden layer.

    `sum((sigmoid((x w1 + b1) w2 + b2) - t)^2) / 2`

    Args:
        x: `Float[batch depth]`.
        w1: `Float[depth hidden]`.
        b1: `Float[hidden]`.
        w2: `Float[hidden 1]`.
        b2: `Float[1]`.
        t: `Float[batch 1]`.

    Returns:
        `Float[]`.
    """
    y = 1 / (1 + np.exp(-((x @ w1 + b1) @ w2 + b2)))
    return np.sum((y - t) ** 2) / 2


@spec(target="plain_layers:Attend", cases={"logits": lambda rng, shape: 2 * rng.normal(size=shape)})
class Attend(Layer):
    """Weighs the inputs by a softmax, and returns the weights too.

    Call arguments:
        inputs: `Float[batch time depth]`.
        logits: `Float[batch time depth]`.
        mask: `Bool[batch time]`. Passed on to both outputs.

    Returns:
        `[Float[batch time depth], Float[batch time depth]]`.
    """

    def call(self, inputs, logits, mask):
        weights = np.exp(logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True))
        return Result([inputs * weights, weights], mask=[mask, mask])


@spec(target="plain_layers:SummedEmbedding", causal=True)
class SummedEmbedding(Layer):
    """Sums the embeddings of the ids so far.

    Call arguments:
        inputs: `Int[batch time]`.

    Returns:
        `Float[batch time 8]`.
    """

    def weights(self, input_shape):
        return [Weight("table", (4, 8), "glorot_uniform")]

    def call(self, inputs, weights):
        return weights["table"][inputs].cumsum(1)


@spec(target="plain_layers:Jitter")
class Jitter(Layer):
    """Adds standard normal noise in training.

    Call arguments:
        inputs: `Float[batch depth]`.

    Returns:
        `Float[batch depth]`.
    """

    def draw_noise(self, rng, input_shape):
        return {"jitter": rng.normal(size=input_shape)}

    def recover_noise(self, probe, inputs):
        return {"jitter": probe(np.zeros_like(inputs))[0]}

    def call(self, inputs, noise):
        return inputs if noise is None else inputs + noise["jitter"]


@spec(target="plain_layers:Rotary", cases={"start_index": choice(0, 1, 7)})
class Rotary(Layer):
    """Turns each pair of features by the position of its step.

    Call arguments:
        inputs: `Float[batch time 2]`.
        start_index: The position of the first step.

    Returns:
        `Float[batch time 2]`.
    """

    def call(self, inputs, start_index=0):
        angles = start_index + np.arange(inputs.shape[1])
        turned = (inputs[..., 0] + 1j * inputs[..., 1]) * np.exp(1j * angles)
        return np.stack([turned.real, turned.imag], -1)


@spec(target="plain_layers:softplus")
def softplus(x):
    """A smooth ramp.

    `y = log(1 + exp(x))`

    Args:
        x: `Float[batch depth]`.

    Returns:
        `Float[batch depth]`.
    """
    return np.logaddexp(0, x)
