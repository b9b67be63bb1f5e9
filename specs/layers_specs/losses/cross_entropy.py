"""Specs of cross entropy between integer labels and logits."""

from dataclasses import KW_ONLY

import numpy as np
from hypothesis import strategies as st

from layers_specs import Array, Hard, Loss, Shape, choice, spec
from layers_specs.losses._smoothed_targets import (
    BAD_TARGETS,
    TARGET_CASES,
    constant,
    nats,
    some_labels,
)

_CASES = {"vocabulary": st.integers(1, 9), "y_true": some_labels, **TARGET_CASES}
_BAD_LABELS = [
    {"vocabulary": 4, "ignore_class": None, "y_true": constant(label)} for label in (-1, 4, 0.5)
]


def _some_banned(rng: np.random.Generator, shape: Shape, y_true: Array) -> Array:
    allowed = (rng.random(shape) < 0.5) | (y_true[..., None] == np.arange(shape[-1]))
    return np.where(allowed, rng.normal(size=shape), -np.inf)


def _nan_where_ignored(rng: np.random.Generator, shape: Shape, y_true: Array) -> Array:
    return np.where(y_true[..., None] == -100, np.nan, rng.normal(size=shape))


@spec(
    cases=_CASES,
    raises={
        "an option is out of range": BAD_TARGETS,
        "one label for each": [
            lambda cross_entropy: cross_entropy([0, 1], [[1.0, 2.0]]),
            lambda cross_entropy: cross_entropy([[0, 1]], [[1.0, 2.0]]),
            lambda cross_entropy: cross_entropy([0], [[]]),
            lambda cross_entropy: cross_entropy(0, 1.0),
        ],
        "too narrow a float": lambda cross_entropy, kit: cross_entropy(
            kit.tensor([0], "bfloat16"), kit.ops.ones((1, 300))
        ),
        "neither a class nor": _BAD_LABELS,
    },
    hard={
        "may be `-inf`": Hard(
            {"logits": _some_banned, "label_smoothing": 0.0, "ignore_class": None}, atol=2e-6
        ),
        "whatever their logits": Hard(
            {"logits": _nan_where_ignored, "ignore_class": -100, "positions": (9,)}, atol=2e-6
        ),
    },
    wide_output=True,
)
def cross_entropy(
    y_true: Array,
    logits: Array,
    *,
    label_smoothing: float = 0.0,
    ignore_class: int | None = None,
    convention: str = "keras",
    subtract_entropy: bool = False,
) -> Array:
    """Returns the softmax cross entropy at each position, for integer labels with smoothing.

    `loss = -sum(target * log_softmax(logits))`

    Where the logits are too many to hold, use `chunked_cross_entropy`, which has the same options.

    Args:
        y_true: `Num[*positions]`. Each position's class, from 0 to `vocabulary - 1`. A last axis of
            size 1 is allowed.
        logits: `Float[*positions vocabulary]`. They may be `-inf` wherever the target is 0.
        label_smoothing: The share of the target that is spread evenly, from 0 to 1.
        ignore_class: A label, in range or not, whose positions get a loss and gradient of 0,
            whatever their logits.
        convention: Where that share goes: `"keras"` spreads it over all classes, and `"t2t"`, as
            Tensor2Tensor does, over all but the label.
        subtract_entropy: Whether to subtract the target's entropy, so that the best loss is 0.
            Tensor2Tensor does.

    Returns:
        `Float[*positions]`, in nats and in at least float32.

    Raises:
        ValueError: If an option is out of range: `label_smoothing`, `ignore_class` or `convention`.
        ValueError: Unless `y_true` holds one label for each non-empty vector of `logits`.
        ValueError: If `y_true` has too narrow a float dtype to tell all the classes apart.
        InvalidArgumentError: If a label in `y_true` is neither a class nor `ignore_class`. Under
            XLA its loss is NaN.

    Examples:
        >>> logits = [2.0, 0.0, 0.0]
        >>> cross_entropy([[0], [-1]], [logits, logits], ignore_class=-1)
        [0.23954, 0.00000]
        >>> cross_entropy(0, logits, label_smoothing=0.1)
        0.37288
        >>> cross_entropy(0, logits, label_smoothing=0.1, convention="t2t")
        0.43954
        >>> cross_entropy(0, logits, label_smoothing=0.1, convention="t2t", subtract_entropy=True)
        0.04515

    References:
        Szegedy, Vanhoucke, Ioffe, Shlens and Wojna, 2016, "Rethinking the Inception Architecture
        for Computer Vision", arXiv:1512.00567, for label smoothing.
    """
    options = {
        "label_smoothing": label_smoothing,
        "ignore_class": ignore_class,
        "convention": convention,
        "subtract_entropy": subtract_entropy,
    }
    return nats(np.reshape(y_true, logits.shape[:-1]), logits, options)


@spec(
    cases={
        **_CASES,
        "sample_weight": lambda rng, shape: rng.uniform(0.1, 2, shape),
        "reduction": choice("sum_over_batch_size", "SUM", "mean", "mean_with_sample_weight"),
    },
    raises={
        "an option is out of range": [*BAD_TARGETS, {"reduction": "median"}],
        "one label for each": lambda CrossEntropyLoss: CrossEntropyLoss()(
            np.eye(2), np.zeros((2, 2))
        ),
        "too narrow a float": lambda CrossEntropyLoss, kit: CrossEntropyLoss()(
            kit.tensor([0], "bfloat16"), kit.ops.ones((1, 300))
        ),
        "`sample_weight` does not match": {
            "batch": 2,
            "positions": (3,),
            "sample_weight": np.ones(3),
        },
        "neither a class nor": _BAD_LABELS,
    },
    hard={
        "whatever the others hold": Hard(
            {
                "mask": lambda rng, shape: rng.random(shape) < 0.6,
                "y_true": lambda mask: np.where(mask, 0, -1),
            }
        )
    },
    wide_output=True,
)
class CrossEntropyLoss(Loss):
    """The mean of `cross_entropy` over the positions that count, for `compile`.

    `loss = sum(sample_weight * nats) / count`

    A position counts unless it is masked or its label is `ignore_class`, and whatever the others
    hold is ignored. Unlike Keras's losses it always takes logits, and never rounds labels to the
    dtype policy. Keras's `name` and `dtype` arguments are accepted too.

    The mean is over the whole batch, however replicas share it. Under a `Strategy`, what they
    return adds up to it, so call it outside any traced function or loop that is inside
    `strategy.run`. Under `DistributedDataParallel`, each process returns all of it in training.

    Args:
        label_smoothing: As in `cross_entropy`.
        ignore_class: As in `cross_entropy`.
        convention: As in `cross_entropy`.
        subtract_entropy: As in `cross_entropy`.
        reduction: As in Keras: `"sum"` does not divide, `"mean_with_sample_weight"` divides by the
            sum of the weights that count, and `None` gives each position's weighted loss.

    Call arguments:
        y_true: `Num[batch *positions]`. The labels. A last axis of size 1 is allowed.
        y_pred: `Float[batch *positions vocabulary]`. The logits.
        sample_weight: `Float[batch *positions]`, or only its leading axes, such as one weight for
            each example.
        mask: `Bool[batch *positions]`. The Keras mask of `y_pred`.

    Returns:
        `Float[]`, in at least float32. It is 0 if no position counts.

    Raises:
        ValueError: If an option is out of range: `label_smoothing`, `ignore_class`, `convention`
            or `reduction`.
        ValueError: Unless `y_true` holds one label for each non-empty vector of `y_pred`.
        ValueError: If `y_true` has too narrow a float dtype to tell all the classes apart.
        ValueError: If `sample_weight` does not match the leading axes of `y_pred`.
        InvalidArgumentError: If an unmasked label in `y_true` is neither a class nor
            `ignore_class`. Under XLA, the loss is NaN.

    Examples:
        >>> labels, logits = np.array([[1, 0]]), np.array([[[0.0, 2.0, 0.0]] * 2])
        >>> CrossEntropyLoss(label_smoothing=0.1, ignore_class=0)(labels, logits)
        0.37288
        >>> CrossEntropyLoss(reduction=None)(labels, logits)
        [[0.23954, 2.23954]]

    References:
        Szegedy, Vanhoucke, Ioffe, Shlens and Wojna, 2016, "Rethinking the Inception Architecture
        for Computer Vision", arXiv:1512.00567, for label smoothing.
    """

    _: KW_ONLY
    label_smoothing: float = 0.0
    ignore_class: int | None = None
    convention: str = "keras"
    subtract_entropy: bool = False
    reduction: str | None = "sum_over_batch_size"

    def call(
        self, y_true: Array, y_pred: Array, sample_weight: Array | None, mask: Array | None
    ) -> Array:
        counts = (y_true != self.ignore_class) & (True if mask is None else mask)
        weights = counts if sample_weight is None else (counts.T * sample_weight.T).T
        weighted = weights * nats(y_true, y_pred, vars(self))
        if self.reduction in (None, "none"):
            return weighted
        divisors = {"sum": 1, "mean_with_sample_weight": weights.sum()}
        return weighted.sum() / (divisors.get(str(self.reduction).lower(), counts.sum()) or 1)
