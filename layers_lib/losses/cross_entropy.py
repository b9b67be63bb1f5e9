"""Cross entropy over a large vocabulary, without ever holding all the logits."""

import math
from typing import Any

import tensorflow as tf

from layers_lib import _private
from layers_lib._arguments import boolean, option, real_number, whole_number
from layers_lib._symbolic import accepts_keras_tensors
from layers_lib._tensors import as_tensor, float_dtype, leading, wide_dtype
from layers_lib.losses._vocabulary_chunks import cross_entropy_in_chunks, vocabulary_size

_LARGEST_EXACT_LABEL = {tf.bfloat16: 2**8, tf.float16: 2**11, tf.float32: 2**24}


def checked_options(
    label_smoothing: Any, ignore_class: Any, convention: Any, subtract_entropy: Any, chunk_size: Any
) -> dict[str, Any]:
    """Returns the options that the function and the head share, by name."""
    ignored = None if ignore_class is None else whole_number("ignore_class", ignore_class)
    return {
        "label_smoothing": real_number("label_smoothing", label_smoothing, minimum=0, maximum=1),
        "ignore_class": ignored,
        "convention": option("convention", convention, ("keras", "t2t")),
        "subtract_entropy": boolean("subtract_entropy", subtract_entropy),
        "chunk_size": whole_number("chunk_size", chunk_size, minimum=1),
    }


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

    Returns:
        `Float[*positions]`, in nats and in at least float32.

    Raises:
        ValueError: If an option is out of range: `label_smoothing`, `ignore_class`, `convention`
            or `chunk_size`.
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

    References:
        Szegedy, Vanhoucke, Ioffe, Shlens and Wojna, 2016, "Rethinking the Inception Architecture
        for Computer Vision", arXiv:1512.00567, for label smoothing.
    """
    options = checked_options(
        label_smoothing, ignore_class, convention, subtract_entropy, chunk_size
    )
    return losses_and_counted(y_true, hidden, table, bias, None, **options)[0]


def losses_and_counted(
    y_true: Any,
    hidden: Any,
    table: Any,
    bias: Any,
    mask: Any,
    *,
    label_smoothing: float,
    ignore_class: int | None,
    convention: str,
    subtract_entropy: bool,
    chunk_size: int,
    name: str = "y_true",
) -> tuple[Any, Any]:
    """Returns each position's loss, and whether it counts. Errors call the labels `name`."""
    labels, hidden, table = as_tensor(y_true), as_tensor(hidden), as_tensor(table)
    biases = [] if bias is None else [as_tensor(bias)]
    dtype = wide_dtype(*(float_dtype(x.dtype) for x in (hidden, table, *biases)))
    _check_shapes(name, labels, hidden, table, *biases)
    _check_label_dtype(name, labels.dtype, table.shape[0])
    vocabulary, depth = vocabulary_size(table), table.shape[1]

    labels = labels if labels.dtype == tf.float64 else _widened(labels)
    counted = tf.ones_like(labels, tf.bool)
    if mask is not None:
        counted &= leading("mask", as_tensor(mask, tf.bool), labels.shape)
    if ignore_class is not None:
        counted &= labels != ignore_class
    ids = tf.cast(labels, tf.int32)
    valid = (ids >= 0) & (ids < vocabulary) & (tf.cast(ids, labels.dtype) == labels)
    bad = counted & ~valid
    with tf.control_dependencies(_assertions(name, labels, hidden, bad, vocabulary)):
        ids = tf.where(counted & valid, ids, 0)

    # Whatever stands at an ignored position, even NaN, must not reach the table's gradient.
    hidden = tf.cast(hidden, dtype)
    if mask is not None or ignore_class is not None:
        hidden = tf.where(counted[..., None], hidden, tf.zeros((), dtype))
    words = tf.cast(vocabulary, dtype)
    on, off = _target(label_smoothing, convention, words)
    losses = cross_entropy_in_chunks(
        tf.reshape(ids, [-1]),
        tf.reshape(hidden, [tf.size(ids), depth]),
        tf.cast(table, dtype),
        tf.cast(biases[0], dtype) if biases else None,
        on=on,
        off=off if label_smoothing else None,
        size=chunk_size,
    )
    losses = tf.reshape(losses, tf.shape(ids))
    if subtract_entropy:
        losses += _x_log_x(on + off) + (words - 1) * _x_log_x(off)
    # A product, so that under XLA a bad label spoils the gradient too.
    losses *= tf.where(bad, tf.constant(math.nan, dtype), tf.ones((), dtype))
    losses = tf.where(counted, losses, tf.zeros((), dtype))
    return tf.ensure_shape(losses, labels.shape.merge_with(hidden.shape[:-1])), counted


def _widened(labels: Any) -> Any:
    if labels.dtype.is_floating:
        return tf.cast(labels, tf.float32)
    return tf.cast(labels, tf.int32 if labels.dtype in (tf.int32, tf.bool) else tf.int64)


def _target(smoothing: float, convention: str, words: Any) -> tuple[Any, Any]:
    """Returns what the label gets beyond the other words, and what each word gets."""
    if convention == "keras":
        return tf.constant(1 - smoothing, words.dtype), smoothing / words
    off = smoothing / tf.maximum(words - 1, 1)
    return 1 - smoothing - off * tf.minimum(words - 1, 1), off


def _x_log_x(x: Any) -> Any:
    return x * tf.math.log(tf.where(x > 0, x, tf.ones_like(x)))


def _misaligned(name: str) -> str:
    return f"`{name}` must hold one label for each vector of hidden states. Received shapes:"


def _check_shapes(name: str, labels: Any, hidden: Any, table: Any, *biases: Any) -> None:
    if table.shape.rank != 2 or table.shape[0] == 0 or not table.shape[1]:
        raise ValueError(
            "`table` must be a non-empty [vocabulary, depth] matrix of known depth. "
            f"Received: table of shape {table.shape}"
        )
    if not hidden.shape.rank or not hidden.shape[-1:].is_compatible_with(table.shape[1:]):
        raise ValueError(
            "The last axis of `hidden` must be the depth of `table`, which is [vocabulary, depth]: "
            f"transpose a Dense kernel. Received shapes: {hidden.shape} and {table.shape}"
        )
    if labels.shape.rank is None or not labels.shape.is_compatible_with(hidden.shape[:-1]):
        raise ValueError(f"{_misaligned(name)} {labels.shape} and {hidden.shape}")
    if not all(bias.shape.is_compatible_with(table.shape[:1]) for bias in biases):
        raise ValueError(
            f"`bias` must have shape {table.shape[:1]}. Received: bias of shape {biases[0].shape}"
        )


def _check_label_dtype(name: str, dtype: Any, vocabulary: int | None) -> None:
    highest = (vocabulary or 2**24) - 1  # For an unknown vocabulary, float32 is the least.
    if highest > _LARGEST_EXACT_LABEL.get(dtype, math.inf):
        raise ValueError(
            f"`{name}` is {dtype.name}, which cannot tell all the words apart. Pass integers."
        )


def _assertions(name: str, labels: Any, hidden: Any, bad: Any, vocabulary: Any) -> list[Any]:
    if _private.in_xla_context():  # It would drop them, with a warning.
        return []
    shapes = [tf.shape(labels), tf.shape(hidden)]
    aligned = tf.reduce_all(shapes[0] == shapes[1][:-1])
    message = (
        f"`{name}` must hold whole numbers from 0 to below the vocabulary's size, or "
        "`ignore_class`. Received size, lowest label and highest label:"
    )
    extremes = [vocabulary, tf.reduce_min(labels), tf.reduce_max(labels)]
    return [
        tf.raw_ops.Assert(condition=aligned, data=[_misaligned(name), *shapes], summarize=8),
        tf.raw_ops.Assert(condition=~tf.reduce_any(bad), data=[message, *extremes]),
    ]
