"""The triggers of the library's specs that can only be written in TensorFlow's terms."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from layers_specs._declare.kinds import call_by_name
from layers_specs._declare.kit import SituationName

Function = Callable[..., Any]


def _props() -> dict[str, Any]:
    """What the functions below may ask for by name. They are made before any tracing."""
    noise, one = keras.layers.Dropout(0.5), keras.Variable(1.0)
    return {
        "count": tf.Variable(0.0),
        "pair": tf.Variable([1.0, 1.0]),
        "one": one,
        "other": keras.Variable(2.0),
        "noisy": lambda x: noise(x, training=True),
        "scaled": tf.function(lambda x: x * one, autograph=False),
        "held": [],
    }


def _differentiate(
    target: Function,
    *,
    make: Function,
    before: Function = lambda: None,
    between: Function = lambda: None,
    graph: bool = False,
    xla: bool = False,
) -> None:
    """Recomputes the function that `make` returns. `between` runs before the backward pass."""
    x, props = tf.Variable([1.0, 2.0]), _props()
    call_by_name(before, props)

    def step() -> Any:
        with tf.GradientTape() as tape:
            y = target(call_by_name(make, props))(x * 1)
        call_by_name(between, props)
        return tape.gradient(y, x)

    gradient = tf.function(step, autograph=False, jit_compile=xla)() if graph or xla else step()
    if xla:  # XLA drops assertions, so raise in their place if the gradient is NaN.
        tf.debugging.check_numerics(gradient, "fn")


def _in_a_graph(*makers: Function) -> list[Function]:
    return [partial(_differentiate, make=make, graph=True) for make in makers]


def _eagerly(*makers: Function) -> list[Function]:
    return [partial(_differentiate, make=make) for make in makers]


def _both_ways(*makers: Function) -> list[Function]:
    return [*_eagerly(*makers), *_in_a_graph(*makers)]


def _swapping(make: Function, first: Function, second: Function) -> list[Function]:
    """The last of `held` is what `first` gives in the forward pass, and then what `second` does."""

    def holding(value: Function) -> Function:
        return lambda held, one, other: held.append(
            call_by_name(value, {"one": one, "other": other})
        )

    swap = partial(_differentiate, make=make, before=holding(first), between=holding(second))
    return [swap, partial(swap, graph=True)]


def _times_held(held: list[Any]) -> Function:
    return lambda x: x * held[-1]


def _calls_held(held: list[Any]) -> Function:
    return lambda x: held[-1](x)


def _makes_one_variable(held: list[Any]) -> Function:
    def fn(x: Any) -> Any:
        if not held:
            held.append(tf.Variable(3.0))
        return x * held[0]

    return fn


def _watch_a_frozen_variable(target: Function) -> None:
    bias = tf.Variable([1.0], trainable=False)
    with tf.GradientTape() as tape:
        tape.watch(bias)
        target(lambda: tf.nn.relu(bias))()


def _wrap_a_stateful_op(target: Function) -> None:
    with tf.GradientTape():
        target(keras.layers.Lambda(lambda x: tf.nn.dropout(x, 0.5)))(tf.ones((2, 4)))


def _differentiate_forwards(target: Function) -> None:
    x = tf.constant(1.0)
    with tf.autodiff.ForwardAccumulator(x, x):
        target(tf.sin)(x)


def _trace_a_sum_across_replicas(target: Function) -> None:
    def pooled(x: Any) -> Any:
        return tf.raw_ops.CrossReplicaSum(input=x, group_assignment=[[0]])

    tf.function(lambda: target(pooled)(tf.ones(2)), autograph=False).get_concrete_function()


def _train_first_in_a_loop(target: Function) -> None:
    wrapper = target(keras.layers.Dense(1))
    wrapper.build((2, 1))
    body = tf.autograph.experimental.do_not_convert(lambda x: wrapper(x, training=True))
    tf.map_fn(body, tf.ones((3, 2, 1)))


def _switch(x: Any, branch: Function) -> Any:
    return tf.switch_case(tf.cast(x[0], "int32"), [lambda: x, branch])


def _loop(x: Any, body: Function) -> Any:
    return tf.while_loop(lambda x: x[0] < 9, lambda x: [body(x)], [x])


_UNREPEATABLE = [
    *_both_ways(
        lambda: lambda x: tf.nn.dropout(x, 0.5),
        lambda: tf.function(lambda x: tf.nn.dropout(x, 0.5), autograph=False),
        lambda count: lambda x: x * count.assign_add(1.0),
        lambda noisy: tf.function(noisy, autograph=False),
    ),
    *_in_a_graph(
        lambda noisy: lambda x: tf.cond(x[0] > 0, lambda: noisy(x), lambda: x),
        lambda: lambda x: tf.cond(x[0] > 0, lambda: tf.random.normal([2]), lambda: x),
        lambda: lambda x: _loop(x, lambda x: x + tf.random.uniform([])),
        lambda: lambda x: _switch(x, lambda: tf.random.shuffle(x)),
    ),
    *_eagerly(
        lambda: lambda x: keras.layers.Dense(1)(x[None]),
        lambda: lambda x: x * tf.Variable(1.0),
        lambda one, scaled: lambda x: (one.assign(2.0), scaled(x))[1],
    ),
    _watch_a_frozen_variable,
]
_CHANGED = [
    *_swapping(_times_held, lambda: tf.constant(2.0), lambda: tf.constant(3.0)),
    *_swapping(_times_held, lambda: 2.0, lambda: 3.0),
    *_swapping(_times_held, lambda one: one, lambda other: other),
    *_swapping(_times_held, lambda one: one, lambda: 1.0),
    *_both_ways(lambda: lambda x: x * np.random.rand()),
    *_swapping(_calls_held, lambda: tf.sin, lambda: tf.cos),
    *_swapping(_calls_held, lambda: tf.sin, lambda: tf.reduce_sum),
    *_swapping(_calls_held, lambda: tf.sin, lambda: lambda x: [x, x]),
    *_swapping(
        lambda held: lambda x: tf.cond(x[0] > 0, lambda: x * held[-1], lambda: x),
        lambda: 2.0,
        lambda: 3.0,
    ),
    *_swapping(lambda held: lambda x: tf.nn.leaky_relu(x, held[-1]), lambda: 0.1, lambda: 0.2),
    *_swapping(
        lambda held, one: lambda x: (held[-1](x), x * one)[1],
        lambda: tf.sin,
        lambda one: lambda x: one.assign(2.0),
    ),
]
_REPEATABLE = _both_ways(
    lambda: lambda x: x * tf.strings.to_number(tf.constant("2")),
    lambda count: lambda x: tf.debugging.check_numerics(x * count, "x"),
    lambda: lambda x: tf.TensorArray("float32", 1).write(0, x).stack(),
    lambda one: lambda x: _switch(x, lambda: x * one),
    lambda other: lambda x: _loop(x, lambda x: x * other),
    lambda: lambda x: x * tf.random.stateless_uniform([2], [1, 2]),
    lambda: lambda x: (tf.Assert(x[0] > 0, [x]), x * float("nan"))[1],
    lambda one: lambda x: x * tf.gather(tf.convert_to_tensor(one)[None], [0, 0]),
    lambda count: lambda x: count,
)
_change_one_entry = partial(
    _differentiate,
    make=lambda count, pair: lambda x: x * count * pair,
    between=lambda pair: pair.assign([1.0, 5.0]),
)

SITUATIONS: Mapping[SituationName, Sequence[Function]] = {
    "a function that cannot run twice": _UNREPEATABLE,
    "a layer that cannot run twice": [_wrap_a_stateful_op],
    "a variable that changes before the gradient": [
        partial(_change_one_entry, graph=True),
        partial(_change_one_entry, xla=True),
    ],
    "a second run that differs": _CHANGED,
    "a second run that is the same": _REPEATABLE,
    "recomputation in forward mode": [_differentiate_forwards],
    "a variable made on the first call": _eagerly(_makes_one_variable),
    "a sum across a TPU's replicas": [_trace_a_sum_across_replicas],
    "a first training call in a loop": [_train_first_in_a_loop],
}
