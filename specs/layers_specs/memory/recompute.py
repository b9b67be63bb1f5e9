"""Specs of the recomputation of one block."""

from collections.abc import Callable, Sequence
from typing import Any

from layers_specs import Array, Layer, Result, Shape, Weight, Weights, spec
from layers_specs.memory._shared import BLOCKS, LAWS


def _differentiated(fn: str, *, before: str = "", between: str = "", graph: bool = False) -> str:
    """Code that takes the gradient of `fn` recomputed, with statements before and between."""
    return f"""
x, count, noise = tf.Variable([1.0, 2.0]), tf.Variable(0.0), keras.layers.Dropout(0.5)
one, other = keras.Variable(1.0), keras.Variable(2.0)
{before}
def step():
    with tf.GradientTape() as tape:
        y = recompute_grad({fn})(x * 1)
    {between}
    return tape.gradient(y, x)
{"tf.function(step, autograph=False)" if graph else "step"}()
"""


_NOISE = "lambda x: noise(x, training=True)"
_UNREPEATABLE = [
    *(
        _differentiated(fn, graph=graph)
        for graph in (False, True)
        for fn in (
            "lambda x: tf.nn.dropout(x, 0.5)",
            "tf.function(lambda x: tf.nn.dropout(x, 0.5), autograph=False)",
            "lambda x: x * count.assign_add(1.0)",
            f"tf.function({_NOISE}, autograph=False)",
        )
    ),
    _differentiated(f"lambda x: tf.cond(x[0] > 0, lambda: ({_NOISE})(x), lambda: x)", graph=True),
    _differentiated(
        "lambda x: tf.cond(x[0] > 0, lambda: tf.random.normal([2]), lambda: x)", graph=True
    ),
    _differentiated("lambda x: keras.layers.Dense(1)(x[None])"),
    _differentiated("lambda x: x * tf.Variable(1.0)"),
    """
bias = tf.Variable([1.0], trainable=False)
with tf.GradientTape() as tape:
    tape.watch(bias)
    recompute_grad(lambda: tf.nn.relu(bias))()
""",
    _differentiated(
        "lambda x: tf.while_loop(lambda x: x[0] < 9, lambda x: [x + tf.random.uniform([])], [x])",
        graph=True,
    ),
    _differentiated(
        "lambda x: tf.switch_case(tf.cast(x[0], 'int32'), [lambda: x, lambda: shuffled(x)])",
        before="shuffled = tf.random.shuffle",
        graph=True,
    ),
    _differentiated(
        "lambda x: (one.assign(2.0), scaled(x))[1]",
        before="scaled = tf.function(lambda x: x * one, autograph=False)",
    ),
]
_ONE_ENTRY_CHANGES = {
    "fn": "lambda x: x * count * pair",
    "before": "pair = tf.Variable([1.0, 1.0])",
    "between": "pair.assign([1.0, 5.0])",
}
# XLA drops the assertion, so this raises in its stead if the gradient is NaN.
_NAN_UNDER_XLA = _differentiated(**_ONE_ENTRY_CHANGES, graph=False).removesuffix("step()\n") + (
    "tf.debugging.check_numerics(tf.function(step, autograph=False, jit_compile=True)(), 'fn')"
)
_CHANGED = [
    _differentiated(fn, before=f"held = [{first}]", between=f"held[0] = {second}", graph=graph)
    for graph in (False, True)
    for fn, first, second in [
        ("lambda x: x * held[0]", "tf.constant(2.0)", "tf.constant(3.0)"),
        ("lambda x: x * held[0]", "2.0", "3.0"),
        ("lambda x: x * held[0]", "one", "other"),
        ("lambda x: x * held[0]", "one", "1.0"),
        ("lambda x: x * np.random.rand()", "None", "None"),
        ("lambda x: held[0](x)", "tf.sin", "tf.cos"),
        ("lambda x: tf.cond(x[0] > 0, lambda: x * held[0], lambda: x)", "2.0", "3.0"),
        ("lambda x: tf.nn.leaky_relu(x, held[0])", "0.1", "0.2"),
        ("lambda x: held[0](x)", "tf.sin", "tf.reduce_sum"),
        ("lambda x: held[0](x)", "tf.sin", "lambda x: [x, x]"),
        ("lambda x: (held[0](x), x * one)[1]", "tf.sin", "lambda x: one.assign(2.0)"),
    ]
]


@spec(
    laws=LAWS
    | {
        "seeds, masks and `training`": ("masks", "inherited_training"),
        "no activations": "keeps_no_activations",
        "of any order": "second_order",
        "`add_loss` and tensors": ("losses", "closures"),
        "spectral norm": "weight_updates",
        "the logits behind": ("logits", "bare_logits"),
        "its layers' attributes as they were": "python_state",
        "Sparse gradients": "sparse_gradients",
        "may be nested": "any_arguments",
        "may be unbuilt": ("unbuilt", "nesting"),
        "mixed precision": ("mixed_precision", "replicas"),
    },
    probes=lambda block: {"fn": block()},
    raises={
        "not callable": "recompute_grad(3)",
        "cannot run twice": _UNREPEATABLE,
        "`KerasTensor`": [
            "recompute_grad(abs)(keras.Input([2]))",
            "recompute_grad(lambda x: x)(x=keras.Input([2]))",
        ],
        "that changes before": [_differentiated(**_ONE_ENTRY_CHANGES, graph=True), _NAN_UNDER_XLA],
        "does something else": _CHANGED,
        "in forward mode": """
x = tf.constant(1.0)
with tf.autodiff.ForwardAccumulator(x, x):
    recompute_grad(tf.sin)(x)
""",
    },
    accepts={
        "creating variables at every call": _differentiated(
            "lambda x: x * (made or made.append(tf.Variable(3.0)) or made)[0]", before="made = []"
        ),
        "a TPU's too": """
pooled = lambda x: tf.raw_ops.CrossReplicaSum(input=x, group_assignment=[[0]])
tf.function(lambda: recompute_grad(pooled)(tf.ones(2)), autograph=False).get_concrete_function()
""",
        "equals the first": [
            _differentiated(fn, graph=graph)
            for graph in (False, True)
            for fn in (
                "lambda x: x * tf.strings.to_number(tf.constant('2'))",
                "lambda x: tf.debugging.check_numerics(x * count, 'x')",
                "lambda x: tf.TensorArray('float32', 1).write(0, x).stack()",
                "lambda x: tf.switch_case(tf.cast(x[0], 'int32'), [lambda: x, lambda: x * one])",
                "lambda x: tf.while_loop(lambda x: x[0] < 9, lambda x: [x * other], [x])",
                "lambda x: x * tf.random.stateless_uniform([2], [1, 2])",
                "lambda x: (tf.Assert(x[0] > 0, [x]), x * float('nan'))[1]",
                "lambda x: x * tf.gather(tf.convert_to_tensor(one)[None], [0, 0])",
                "lambda x: count",
            )
        ],
    },
)
def recompute_grad(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `fn` in a form that keeps its inputs for the backward pass, and no activations.

    `fn` runs again when its gradient is needed, from the weights, seeds, masks and `training`
    of the first run. So it gives the same values and the same gradients as `fn`, of any order,
    with dropout, batch norm, spectral norm, `add_loss` and tensors that `fn` closes over, under
    mixed precision and on replicas. State is updated once. Sparse gradients stay sparse. Arguments
    and outputs may be nested and hold anything. Keras's cross entropies, inside `fn` or after it,
    still find the logits behind a softmax or a sigmoid.

    The second run equals the first, or is an error. It sees the variables that `fn` closes over,
    its globals and its layers' attributes as they were, so a loop variable is safe. Its ops and
    constants are compared with the first run's. Python's own effects, such as `print`, happen
    again. A tensor that `fn` stores on a layer, or returns inside any object, has its gradient.
    Reductions across replicas are repeated, a TPU's too.

    Args:
        fn: A function or a layer. Layers that it calls may be unbuilt, or recomputed too.

    Returns:
        A function with the arguments and outputs of `fn`. In a functional model, use `Recompute`.

    Raises:
        TypeError: If `fn` is not callable.
        TypeError: If `fn` is given a `KerasTensor`.
        ValueError: If `fn` does what cannot run twice: a stateful op such as those of
            `tf.random`, an assignment to a `tf.Variable`, creating variables at every call, or a
            Keras assignment or random draw inside `tf.cond`, a TensorFlow loop or an inner
            `tf.function`.
        ValueError: If `fn` does something else on its second run, as it would with NumPy noise or
            a list whose contents have changed.
        ValueError: If `fn` is differentiated in forward mode.
        InvalidArgumentError: If it reads a `tf.Variable` that changes before the gradient is taken.
            Under XLA the gradient is NaN.

    Examples:
        >>> x = tf.Variable([1.0, 2.0])
        >>> with tf.GradientTape() as tape:
        ...     y = recompute_grad(lambda x, power: x**power)(x, power=3)
        >>> tape.gradient(y, x)
        [3.000, 12.000]
        >>> with tf.GradientTape() as tape:
        ...     y = x
        ...     for factor in (2.0, 3.0, 4.0):
        ...         y = recompute_grad(lambda x: x * factor)(y)
        >>> tape.gradient(y, x)
        [24.000, 24.000]

    References:
        Chen, Xu, Zhang and Guestrin, 2016, "Training Deep Nets with Sublinear Memory Cost",
        arXiv:1604.06174.
    """
    return fn


_RANDOM_LAYER = """
with tf.GradientTape():
    Recompute(keras.layers.Lambda(lambda x: tf.nn.dropout(x, 0.5)))(tf.ones((2, 4)))
"""


@spec(
    cases={"layer": BLOCKS},
    laws=LAWS
    | {
        "as in `recompute_grad`": (
            *("losses", "closures", "sparse_gradients", "weight_updates", "second_order"),
            *("unbuilt", "inherited_training", "mixed_precision", "replicas", "nesting", "logits"),
        ),
        "without keeping its activations": "keeps_no_activations",
        "takes the layer's place": "stands_in",
        "Every call argument": ("any_arguments", "masks"),
    },
    probes=lambda block: {"layer": block()},
    raises={
        "not a Keras layer": "Recompute(abs)",
        "cannot run twice": _RANDOM_LAYER,
        "is given to the wrapper": [
            "Recompute(LayerNorm(), activity_regularizer='l2')",
            "Recompute(LayerNorm(), dtype='float64')",
        ],
    },
)
class Recompute(Layer):
    """Runs a layer without keeping its activations for the backward pass.

    The layer runs again when its gradient is needed, as in `recompute_grad` and within its
    limits. It gives the same values and the same gradients as the layer alone. State is updated
    once. Every call argument goes to the layer, and its outputs and their masks come back.

    The wrapper takes the layer's place, name and public attributes, and `.layer` is the layer
    itself. Weights move both ways between a wrapped and an unwrapped model, through `set_weights`
    and `.weights.h5` files. Setting an attribute sets the layer's. To use the layer twice in one
    model, share the wrapper or give it a `name` of its own. Only a shared wrapper stays tied in a
    clone.

    Args:
        layer: Any Keras layer or model.

    Call arguments:
        inputs: `Float[batch *positions depth]`. Or whatever else `layer` takes.
        mask: `Bool[batch *positions]`. Treated as `layer` treats it.
        training: Passed to `layer`.

    Returns:
        `Float[batch *positions depth]`, or whatever else `layer` returns.

    Raises:
        TypeError: If `layer` is not a Keras layer.
        ValueError: If `layer` does what cannot run twice, as `recompute_grad` defines it.
        ValueError: If an `activity_regularizer` or a `dtype` is given to the wrapper and not to
            `layer`.

    Examples:
        >>> Recompute(LayerNorm())(np.array([[1.0, 3.0]]))
        [[-1.000, 1.000]]
        >>> norm = LayerNorm()
        >>> Recompute(norm).layer is norm
        True
    """

    layer: Any

    def weights(self, input_shape: Shape) -> Sequence[Weight]:
        return [weight.under("layer") for weight in self.layer.weights(input_shape)]

    def call(self, inputs: Array, weights: Weights, mask: Array | None, training: bool) -> Result:
        return self.layer.run(weights, under="layer", inputs=inputs, mask=mask, training=training)

    def compose(self, inputs: Any, ops: Any, **kwargs: Any) -> Any:
        return self.layer(inputs, **kwargs)
