"""A training step as a user of each backend writes it."""

import keras
import numpy as np
import pytest
from keras import ops

BACKEND = keras.backend.backend()
only_jax = pytest.mark.skipif(BACKEND != "jax", reason="is about JAX")
only_torch = pytest.mark.skipif(BACKEND != "torch", reason="is about PyTorch")


def gradients(loss_of, x, variables=(), *, compiled=True):
    """Returns the loss, its gradients for `x` and the trainable variables, and the other ones.

    The variables are left as they were. PyTorch compiles only if `compiled` is "torch too".
    """
    trained = [v for v in variables if v.trainable]
    others = [v for v in variables if not v.trainable]
    x = ops.convert_to_tensor(x)
    if BACKEND == "tensorflow":
        return _on_a_tape(loss_of, x, trained, others, compiled)
    if BACKEND == "torch":
        import torch

        before, x = [v.numpy() for v in variables], x.detach().requires_grad_()
        loss = (torch.compile(loss_of) if compiled == "torch too" else loss_of)(x)
        found = torch.autograd.grad(loss, [x, *(v.value for v in trained)], materialize_grads=True)
        results = [ops.convert_to_numpy(each) for each in (loss, *found, *others)]
        for variable, value in zip(variables, before, strict=True):
            variable.assign(value)
        return results
    import jax

    def pure(x, values, state):
        mapping = zip([*trained, *others], [*values, *state], strict=True)
        with keras.StatelessScope(mapping, collect_losses=True) as scope:
            return loss_of(x), [scope.get_current_value(v) for v in others]

    step = jax.value_and_grad(pure, (0, 1), has_aux=True)
    values = [[v.value for v in group] for group in (trained, others)]
    (loss, state), (dx, dw) = (jax.jit(step) if compiled else step)(x, *values)
    return [np.asarray(each) for each in (loss, dx, *dw, *state)]


def _on_a_tape(loss_of, x, trained, others, compiled):
    import tensorflow as tf

    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = loss_of(x)
        sources = [x, *(v.value for v in trained)]
        return loss, *tape.gradient(loss, sources, unconnected_gradients="zero")

    before = [v.numpy() for v in others]
    found = (tf.function(step, jit_compile=True) if compiled else step)(x)
    results = [tf.convert_to_tensor(each).numpy() for each in (*found, *others)]
    for variable, value in zip(others, before, strict=True):
        variable.assign(value)
    return results


def assert_same(found, expected, tolerance=1e-5):
    for index, (a, b) in enumerate(zip(found, expected, strict=True)):
        a, b = (np.asarray(ops.convert_to_numpy(each), float) for each in (a, b))
        atol = tolerance * max(np.abs(b).max(initial=0), 1e-2)
        np.testing.assert_allclose(a, b, tolerance, atol, equal_nan=False, err_msg=f"No. {index}")


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")
