"""The step of a scheduled mix, and the right values of targeted dropout."""

import numpy as np
import tensorflow as tf

from tests.t2t.hooks import calls, converts_weights, corrects


@calls("mix")
def without_the_step(recipe, global_step=None, **arguments):
    return recipe(**arguments)


@converts_weights("mix")
def step_as_a_weight(variables, steps, global_step=None, **_):
    return [tf.constant(steps if global_step is None else global_step, tf.float32)]


@corrects("weight_targeting")
def weight_targeting(variables, w, k):
    columns = abs(w.numpy()).reshape(-1, w.shape[-1])
    marked = np.zeros_like(columns)
    np.put_along_axis(marked, np.argsort(columns, 0, kind="stable")[: int(k)], 1, 0)
    return marked.reshape(w.shape)


@corrects("unit_targeting")
def unit_targeting(variables, w, k):
    norms = np.linalg.norm(w.numpy().reshape(-1, w.shape[-1]), axis=0)
    marked = np.zeros(w.shape, np.float32)
    marked[..., np.argsort(norms, kind="stable")[: int(k)]] = 1
    return marked


@corrects("targeted_dropout")
def targeted_dropout(variables, inputs, k, keep_prob, targeting_fn, is_training, do_prune=False):
    marks = globals()[targeting_fn.__name__]
    return inputs * (1 - marks({}, inputs, round(k * (1 - keep_prob)) if do_prune else 0))


@corrects("td_conv")
def td_conv(
    variables,
    inputs,
    targeting_count,
    targeting_fn,
    keep_prob,
    padding,
    do_prune=True,
    strides=1,
    dilation_rate=1,
    activation=tf.identity,
    **_,
):
    kernel, *bias = variables.values()
    kernel = targeted_dropout({}, kernel, targeting_count, keep_prob, targeting_fn, False, do_prune)
    return activation(
        tf.nn.conv2d(inputs, kernel, strides, padding, "NHWC", dilation_rate) + sum(bias)
    )
