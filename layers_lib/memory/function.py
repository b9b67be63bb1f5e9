"""Recomputation of a function."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import keras

from layers_lib._backends import backend, specialized


@specialized("tensors")
def converted_like_caller(fn: Callable[..., Any]) -> Any:
    """Returns `fn` converted by AutoGraph, if the calling code was."""
    return fn


def is_symbolic(*values: Any) -> bool:
    """Whether there is a `KerasTensor` anywhere in `values`."""
    return any(isinstance(leaf, keras.KerasTensor) for leaf in keras.tree.flatten(values))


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
    Reductions across replicas are repeated, a TPU's too. Some backends refuse less than is listed
    here, or in their own words: the manual's page on backends has the details.

    Args:
        fn: A function or a layer. Layers that it calls may be unbuilt, or recomputed too.

    Returns:
        A function with the arguments and outputs of `fn`. In a functional model, use `Recompute`.

    Raises:
        TypeError: If `fn` is not callable.
        TypeError: If `fn` is given a `KerasTensor`.
        ValueError: If `fn` does what cannot run twice: a stateful op, such as a random draw
            that bypasses `keras.random`; an assignment to a variable that is not Keras's; creating
            variables at every call; or a Keras assignment or random draw inside a traced branch,
            a traced loop or an inner traced function.
        ValueError: If `fn` does something else on its second run, as it would with NumPy noise or
            a list that has grown.
        ValueError: If `fn` is differentiated in forward mode.
        InvalidArgumentError: If it reads a variable that is not Keras's, and that changes before
            the gradient is taken. Under XLA the gradient is NaN.

    Examples:
        >>> x = np.array([1.0, 2.0])
        >>> recompute_grad(lambda x, power: x**power)(x, power=3)
        [1.000, 8.000]
        >>> for factor in (2.0, 3.0, 4.0):
        ...     x = recompute_grad(lambda x: x * factor)(x)
        >>> x
        [24.000, 48.000]

    References:
        Chen, Xu, Zhang and Guestrin, 2016, "Training Deep Nets with Sublinear Memory Cost",
        arXiv:1604.06174.
    """
    if not callable(fn):
        raise TypeError(f"`fn` must be a function or a layer. Received: fn={fn!r}")

    @functools.wraps(fn, updated=())
    def recomputed(*args: Any, **kwargs: Any) -> Any:
        if is_symbolic(args, kwargs):
            raise TypeError(
                "A functional model cannot hold a recomputed `fn`. Make it a layer, and call "
                "`Recompute(layer)` on the `KerasTensor`s."
            )
        return backend.recomputation.call_recomputed(converted_like_caller(fn), *args, **kwargs)

    if not inspect.isroutine(fn):
        del recomputed.__wrapped__  # AutoGraph would look there for source code, and warn.
    return recomputed
