"""Cross entropy between integer labels and logits."""

from collections.abc import Mapping
from typing import Any

import keras
from keras import ops

from layers_lib._backends.private_keras.attachments import get_mask
from layers_lib._core.dtypes import float_dtype, wide_dtype
from layers_lib._core.shapes import merged_shape, shape_of, with_checked_shape
from layers_lib._core.symbolic import accepts_keras_tensors, as_written
from layers_lib._core.tensors import as_tensor
from layers_lib.losses import _weighting
from layers_lib.losses._targets import read_targets, target_options


@accepts_keras_tensors
def cross_entropy(
    y_true: Any,
    logits: Any,
    *,
    label_smoothing: float = 0.0,
    ignore_class: int | None = None,
    convention: str = "keras",
    subtract_entropy: bool = False,
) -> Any:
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
    options = target_options(label_smoothing, ignore_class, convention, subtract_entropy)
    return _losses_and_counted("logits", y_true, logits, None, options)[0]


@keras.saving.register_keras_serializable(package="layers_lib")
class CrossEntropyLoss(keras.losses.Loss):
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

    def __init__(
        self,
        *,
        label_smoothing: float = 0.0,
        ignore_class: int | None = None,
        convention: str = "keras",
        subtract_entropy: bool = False,
        reduction: str | None = "sum_over_batch_size",
        **kwargs: Any,
    ) -> None:
        reduction = reduction.lower() if isinstance(reduction, str) else reduction
        super().__init__(reduction=reduction, **kwargs)
        self._options = target_options(label_smoothing, ignore_class, convention, subtract_entropy)

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        # Keras's own would round the labels to `dtype`, and match weights to the last axes.
        losses, counted = self._score(y_true, y_pred)
        return _weighting.reduce(losses, sample_weight, counted, self.reduction)

    def call(self, y_true: Any, y_pred: Any) -> Any:
        return self._score(y_true, y_pred)[0]

    def _score(self, y_true: Any, y_pred: Any) -> tuple[Any, Any]:
        mask = get_mask(y_pred)
        return _losses_and_counted("y_pred", y_true, y_pred, mask, self._options, self.dtype)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | self._options


@as_written
def _losses_and_counted(
    name: str,
    y_true: Any,
    logits: Any,
    mask: Any,
    options: Mapping[str, Any],
    dtype: Any = "float32",
) -> tuple[Any, Any]:
    """Returns each position's loss, and whether it counts. Errors call the logits `name`."""
    labels, logits = as_tensor(y_true), as_tensor(logits)
    if not logits.ndim or logits.shape[-1] == 0:
        raise ValueError(
            f"`{name}` must have a known rank, and one or more classes on its last axis. "
            f"Received: {name} of shape {shape_of(logits)}"
        )
    if labels.ndim == logits.ndim and labels.shape[-1] == 1:
        labels = labels[..., 0]
    logits = ops.cast(logits, wide_dtype(float_dtype(logits.dtype), dtype))
    vocabulary = ops.shape(logits)[-1]
    targets = read_targets("y_true", labels, logits, vocabulary, mask, options)
    positions = merged_shape(labels.shape, logits.shape[:-1])

    if mask is not None or options["ignore_class"] is not None:
        # Whatever stands at an ignored position, even NaN, must not reach the gradient.
        logits = ops.where(targets.counted[..., None], logits, ops.zeros((), logits.dtype))
    losses = targets.cross_entropy(targets.ids, logits)
    return with_checked_shape(targets.finished(losses), positions), targets.counted
