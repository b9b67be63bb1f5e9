"""The spec of recomputing a function."""

from collections.abc import Callable
from typing import Any

import numpy as np

from layers_specs import Kit, spec
from layers_specs._declare.kit import Situations
from layers_specs.memory._shared import LAWS


def _require_close(kit: Kit, tensor: Any, expected: list[int]) -> None:
    np.testing.assert_allclose(kit.ops.convert_to_numpy(tensor), expected, 1e-5)


def _pass_a_keyword(recompute_grad: Any, kit: Kit) -> None:
    x = kit.variable([1.0, 2.0])
    gradient = kit.gradient(lambda: recompute_grad(lambda x, power: x**power)(x, power=3), x)
    _require_close(kit, gradient, [3, 12])


def _close_over_a_loop_variable(recompute_grad: Any, kit: Kit) -> None:
    x = kit.variable([1.0, 2.0])

    def product() -> Any:
        y = x
        for factor in (2.0, 3.0, 4.0):
            y = recompute_grad(lambda x: x * factor)(y)  # noqa: B023
        return y

    _require_close(kit, kit.gradient(product, x), [24, 24])


_factor = 1.0


def _read_a_global_that_changes(recompute_grad: Any, kit: Kit) -> None:
    x = kit.variable([1.0, 2.0])

    def product() -> Any:
        global _factor
        y = x
        for _factor in (2.0, 3.0, 4.0):
            y = recompute_grad(lambda x: x * _factor)(y)  # noqa: B023
        return y

    _require_close(kit, kit.gradient(product, x), [24, 24])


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
        "not callable": {"fn": 3},
        "cannot run twice": Situations("a function that cannot run twice"),
        "`KerasTensor`": [
            lambda recompute_grad, kit: recompute_grad(abs)(kit.symbolic([2])),
            lambda recompute_grad, kit: recompute_grad(lambda x: x)(x=kit.symbolic([2])),
        ],
        "that changes before": Situations("a variable that changes before the gradient"),
        "does something else": Situations("a second run that differs"),
        "in forward mode": Situations("recomputation in forward mode"),
    },
    accepts={
        "may be nested and hold anything": _pass_a_keyword,
        "a loop variable is safe": _close_over_a_loop_variable,
        "its globals": _read_a_global_that_changes,
        "creating variables at every call": Situations("a variable made on the first call"),
        "a TPU's too": Situations("a sum across a TPU's replicas"),
        "equals the first": Situations("a second run that is the same"),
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
    return fn
