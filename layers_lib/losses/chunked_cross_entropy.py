"""Cross entropy over a large vocabulary, without ever holding all the logits."""

from collections.abc import Callable
from typing import Any

from keras import ops

from layers_lib._core.arguments import real_number, whole_number
from layers_lib._core.dtypes import float_dtype, wide_dtype
from layers_lib._core.shapes import can_be_equal, merged_shape, shape_of, with_checked_shape
from layers_lib._core.symbolic import accepts_keras_tensors
from layers_lib._core.tensors import as_tensor
from layers_lib.losses._targets import read_targets, target_options
from layers_lib.losses._vocabulary_chunks import Finish, cross_entropy_in_chunks, soft_capped


def checked_options(
    label_smoothing: Any, ignore_class: Any, convention: Any, subtract_entropy: Any, chunk_size: Any
) -> dict[str, Any]:
    """Returns the options that the function and the head share, by name."""
    options = target_options(label_smoothing, ignore_class, convention, subtract_entropy)
    return options | {"chunk_size": whole_number("chunk_size", chunk_size, minimum=1)}


@accepts_keras_tensors
def chunked_cross_entropy(
    y_true: Any,
    hidden: Any,
    table: Any,
    *,
    bias: Any = None,
    label_smoothing: float = 0.0,
    ignore_class: int | None = None,
    convention: str = "keras",
    subtract_entropy: bool = False,
    chunk_size: int = 512,
    soft_cap: float | None = None,
) -> Any:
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
    options = checked_options(
        label_smoothing, ignore_class, convention, subtract_entropy, chunk_size
    )
    finish = None if soft_cap is None else _capping(real_number("soft_cap", soft_cap))
    return losses_and_counted(y_true, hidden, table, bias, None, finish=finish, **options)[0]


def _capping(soft_cap: float) -> Finish:
    if soft_cap <= 0:
        raise ValueError(f"`soft_cap` must be above 0, or None. Received: soft_cap={soft_cap!r}")
    return lambda products, *bias: soft_capped(sum(bias, products), soft_cap)


def losses_and_counted(
    y_true: Any,
    hidden: Any,
    table: Any,
    bias: Any,
    mask: Any,
    *,
    finish: Finish | None,
    name: str = "y_true",
    expected_weights: Callable[[Any], Any] | None = None,
    **options: Any,
) -> tuple[Any, Any]:
    """Returns each position's loss, and whether it counts. Errors call the labels `name`.

    `expected_weights(counted)` gives the weights of the sum whose gradient will likely be taken.
    """
    labels, hidden, table = as_tensor(y_true), as_tensor(hidden), as_tensor(table)
    biases = [] if bias is None else [as_tensor(bias)]
    dtype = wide_dtype(*(float_dtype(x.dtype) for x in (hidden, table, *biases)))
    _check_shapes(hidden, table, *biases)
    hidden = ops.cast(hidden, dtype)
    targets = read_targets(name, labels, hidden, ops.shape(table)[0], mask, options)

    # Whatever stands at an ignored position, even NaN, must not reach the table's gradient.
    if mask is not None or options["ignore_class"] is not None:
        hidden = ops.where(targets.counted[..., None], hidden, ops.zeros((), dtype))
    losses = cross_entropy_in_chunks(
        ops.reshape(targets.ids, [-1]),
        ops.reshape(hidden, [-1, table.shape[1]]),
        ops.cast(table, dtype),
        ops.cast(biases[0], dtype) if biases else None,
        on=targets.on,
        off=targets.off if options["label_smoothing"] else None,
        size=options["chunk_size"],
        finish=finish,
        weights=expected_weights and ops.reshape(expected_weights(targets.counted), [-1]),
    )
    losses = targets.finished(ops.reshape(losses, ops.shape(targets.ids)))
    return with_checked_shape(
        losses, merged_shape(labels.shape, hidden.shape[:-1])
    ), targets.counted


def _check_shapes(hidden: Any, table: Any, *biases: Any) -> None:
    if table.ndim != 2 or table.shape[0] == 0 or not table.shape[1]:
        raise ValueError(
            "`table` must be a non-empty [vocabulary, depth] matrix of known depth. "
            f"Received: table of shape {shape_of(table)}"
        )
    if not hidden.ndim or not can_be_equal(hidden.shape[-1:], table.shape[1:]):
        raise ValueError(
            "The last axis of `hidden` must be the depth of `table`, which is [vocabulary, depth]: "
            f"transpose a Dense kernel. Received shapes: {shape_of(hidden)} and {shape_of(table)}"
        )
    if not all(can_be_equal(shape_of(bias), table.shape[:1]) for bias in biases):
        raise ValueError(
            f"`bias` must have shape {shape_of(table)[:1]}. "
            f"Received: bias of shape {shape_of(biases[0])}"
        )
