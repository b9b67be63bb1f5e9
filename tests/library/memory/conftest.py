import numpy as np
import pytest
import tensorflow as tf


def _in_mode(function, mode):
    if mode == "eager":
        return function
    return tf.function(function, jit_compile=mode == "xla", autograph=False)


def _outcome(fn, inputs, owners, mode, order):
    """Returns all that a training step shows of `fn`, and puts the state back."""
    variables = [v for owner in owners for v in owner.variables]
    for layer in (layer for owner in owners for layer in getattr(owner, "blocks", [owner])):
        variables += getattr(layer, "states", None) or []  # Keras does not list an RNN's.
    weights = [v for v in variables if v.trainable]
    before = [v.numpy() for v in variables]

    def first_order(*inputs):
        floats = [x for x in inputs if x.dtype.is_floating]
        with tf.GradientTape() as tape:
            tape.watch(floats)
            outputs = fn(*inputs)
            losses = [loss for owner in owners for loss in getattr(owner, "losses", [])]
            leaves = [y for y in tf.nest.flatten(outputs) if y is not None]
            terms = [tf.sin(tf.cast(y, tf.float64) + 1) for y in leaves if y.dtype.is_floating]
            total = sum(tf.reduce_sum(tf.cast(term, tf.float64)) for term in terms + losses)
        masks = [getattr(y, "_keras_mask", None) for y in leaves]
        return [outputs, masks, losses, tape.gradient(total, floats + weights)]

    def second_order(*inputs):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            gradients = [g for g in first_order(*inputs)[-1] if g is not None]
            penalty = sum(tf.reduce_sum(tf.square(g)) for g in gradients)
        return tape.gradient(penalty, [*inputs, *weights], unconnected_gradients="zero")

    step = first_order if order == 1 else second_order
    shown = _in_mode(step, mode)(*map(tf.constant, inputs))
    after = [v.numpy() for v in variables]
    for variable, value in zip(variables, before, strict=True):
        variable.assign(value)
    return tf.nest.flatten([shown, after])


@pytest.fixture
def in_mode():
    return _in_mode


@pytest.fixture
def assert_same():
    """Holds outputs, masks, losses, gradients and state of `wrapped` to those of `plain`."""

    def check(plain, wrapped, inputs, owners, mode="eager", *, order=1, tolerance=1e-5):
        plain(*map(tf.constant, inputs))  # Builds the layers.
        expected, found = (_outcome(f, inputs, owners, mode, order) for f in (plain, wrapped))
        assert [type(x) for x in found] == [type(x) for x in expected]
        for ours, theirs in zip(found, expected, strict=True):
            if theirs is not None:
                ours, theirs = (tf.convert_to_tensor(x).numpy() for x in (ours, theirs))
                assert ours.dtype == theirs.dtype
                exact = theirs.dtype.kind in "biu"
                ours, theirs = ours.astype(float), theirs.astype(float)
                atol = 0 if exact else tolerance * max(1, np.abs(theirs).max(initial=0))
                np.testing.assert_allclose(ours, theirs, rtol=0, atol=atol, equal_nan=False)

    return check


@pytest.fixture
def x():
    return np.random.default_rng(0).normal(size=(3, 4, 6)).astype("float32")
