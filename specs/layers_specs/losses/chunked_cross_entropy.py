"""The spec of cross entropy over a large vocabulary."""

import numpy as np
from hypothesis import strategies as st

from layers_specs import Array, Hard, choice, spec
from layers_specs.losses._smoothed_targets import (
    BAD_CHUNKED_OPTIONS,
    CHUNKED_CASES,
    constant,
    nats,
    some_labels,
)


@spec(
    cases={
        "vocabulary": st.integers(1, 9),
        "y_true": some_labels,
        "soft_cap": choice(None, 0.5, 30.0),
        **CHUNKED_CASES,
    },
    raises={
        "an option is out of range": [
            *BAD_CHUNKED_OPTIONS,
            *({"soft_cap": x} for x in (0, -1, np.inf)),
        ],
        "do not fit together": [
            lambda target: target([0, 1], [[1.0]], [[1.0], [2.0]]),
            lambda target: target([0], [[1.0]], [[1.0, 2.0]]),
            lambda target: target([0], [[1.0]], [[1.0], [2.0]], bias=[1.0]),
        ],
        "too narrow a float": lambda target, kit: target(
            kit.tensor([0], "bfloat16"), kit.ops.ones((1, 2)), kit.ops.ones((300, 2))
        ),
        "neither a word nor": [
            {"vocabulary": 4, "ignore_class": None, "y_true": constant(label)}
            for label in (-1, 4, 0.5)
        ],
    },
    hard={"any size": Hard({"vocabulary": choice(1024, 1100), "chunk_size": 512, "depth": 2})},
    wide_output=True,
)
def chunked_cross_entropy(
    y_true: Array,
    hidden: Array,
    table: Array,
    *,
    bias: Array | None = None,
    label_smoothing: float = 0.0,
    ignore_class: int | None = None,
    convention: str = "keras",
    subtract_entropy: bool = False,
    chunk_size: int = 512,
    soft_cap: float | None = None,
) -> Array:
    """Returns the softmax cross entropy at each position, without holding all the logits.

    `loss = -sum(target * log_softmax(hidden @ table.T + bias))`

    The vocabulary may have any size. It is visited in chunks, once for the loss and once more for
    the gradient. All arithmetic, the products included, is in at least float32.

    Args:
        y_true: `Num[*positions]`. Each position's word, from 0 to `vocabulary - 1`.
        hidden: `Float[*positions depth]`. The hidden states.
        table: `Float[vocabulary depth]`. One row for each word, as in an embedding.
        bias: `Float[vocabulary]`. Added to the logits. `None` means 0.
        label_smoothing: The share of the target that is spread evenly, from 0 to 1.
        ignore_class: A label, in range or not, whose positions get a loss and gradient of 0.
        convention: Where that share goes: `"keras"` spreads it over all words, and `"t2t"`, as
            Tensor2Tensor does, over all but the label.
        subtract_entropy: Whether to subtract the target's entropy, so that the best loss is 0.
            Tensor2Tensor does.
        chunk_size: The number of words whose logits are held at once. It affects only memory,
            speed and rounding.
        soft_cap: If given, each logit, with its bias, becomes `soft_cap * tanh(logit / soft_cap)`.

    Returns:
        `Float[*positions]`, in nats and in at least float32.

    Raises:
        ValueError: If an option is out of range: `label_smoothing`, `ignore_class`, `convention`,
            `chunk_size` or `soft_cap`.
        ValueError: If the shapes of `y_true`, `hidden`, `table` and `bias` do not fit together.
        ValueError: If `y_true` has too narrow a float dtype to tell all the words apart.
        InvalidArgumentError: If a label in `y_true` is neither a word nor `ignore_class`. Under
            XLA its loss is NaN.

    Examples:
        >>> table = [[2.0], [0.0], [0.0]]
        >>> chunked_cross_entropy([0, -1], [[1.0], [1.0]], table, ignore_class=-1)
        [0.23954, 0.00000]
        >>> chunked_cross_entropy([0], [[1.0]], table, label_smoothing=0.1)
        [0.37288]
        >>> chunked_cross_entropy([0], [[1.0]], table, label_smoothing=0.1, convention="t2t")
        [0.43954]
        >>> chunked_cross_entropy([0], [[1.0]], table, soft_cap=1.0)
        [0.56685]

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
    logits = hidden @ table.T + (0 if bias is None else bias)
    if soft_cap is not None:
        logits = soft_cap * np.tanh(logits / soft_cap)
    return nats(y_true, logits, options)
