"""The gradient of reversible blocks, from their outputs, and the check that it can be trusted."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from layers_lib._backends.tensorflow import blockwise
from layers_lib._backends.tensorflow.recomputation.gradients import (
    add_gradients,
    after,
    with_gradient,
)
from layers_lib._backends.tensorflow.recomputation.recording import Recording
from layers_lib._core.replay import one_if_recovered, refusal

Step = Callable[[Any], Any]


def reversibly(steps: Sequence[Step], x: Any, tolerance: float) -> Any:
    """Runs `a, b = b, a + step(b)` for each step, and keeps only `x` and the last `a` and `b`.

    The gradient is refused if the earliest recovered input is off by more than `tolerance`.
    """
    # In a graph the steps stay differentiable, for the sake of any tensor that they store.
    a, b = _halves(tf.stop_gradient(x) if tf.executing_eagerly() else x)
    recordings = []
    for step in steps:
        recording = Recording(step, (b,), {}, with_logits=False)
        a, b = b, a + recording.take_output()
        recordings.append(recording)
    _refuse_hidden_paths(recordings)
    counts = [len(recording.results) for recording in recordings]

    def backward(cotangents: list[Any]) -> list[Any]:
        # Starting from the tied `y` makes the reconstruction differentiable in its turn.
        dy = tf.zeros_like(y) if cotangents[0] is None else cotangents[0]
        (a, b), (da, db), (x1, x2) = _halves(y), _halves(dy), _halves(x)
        gradients: list[Any] = []
        passes = list(zip(recordings, _grouped(cotangents[1:], counts), strict=True))
        for recording, other_cotangents in reversed(passes):
            is_first = recording is recordings[0]
            replay = recording.replay([x2 if is_first else a], [True], [db, *other_cotangents])
            a, b = b - replay.results[0], a
            da, db = db, add_gradients([da, *replay.argument_gradients])
            # Left for later, a weight's gradient or the next input would keep activations alive.
            (db,) = after([a, *replay.source_gradients], [db])
            gradients[:0] = replay.source_gradients
        gradients.insert(0, tf.concat([da, db], axis=-1))
        if len(steps) == 2:  # No recovered input was used.
            return gradients
        factor = one_if_recovered(a - x1, x1 + replay.results[0], tolerance)
        return [_scaled(gradient, factor) for gradient in gradients]

    y, *others = with_gradient(
        [tf.stop_gradient(tf.concat([a, b], axis=-1)), *(x for r in recordings for x in r.results)],
        [x, *(source for recording in recordings for source in recording.sources)],
        backward,
    )
    for recording, own in zip(recordings, _grouped(others, counts), strict=True):
        recording.finish(own)
    return y


def _halves(x: Any) -> list[Any]:
    return list(tf.split(x, 2, axis=-1))


def _grouped(values: Sequence[Any], counts: Sequence[int]) -> list[list[Any]]:
    remaining = iter(values)
    return [list(itertools.islice(remaining, count)) for count in counts]


def _refuse_hidden_paths(recordings: Sequence[Recording]) -> None:
    left = {id(tensor): tensor for recording in recordings for tensor in recording.left_behind()}
    if any(id(source) in left for recording in recordings for source in recording.sources):
        raise refusal(
            "uses a tensor that an earlier layer of `blocks` stored",
            "Compute that tensor before the `ReversibleStack`, or use a `RecomputeStack`.",
        )


def _scaled(gradient: Any, factor: Any) -> Any:
    if isinstance(gradient, tf.IndexedSlices):
        values = _scaled(gradient.values, factor)
        return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
    return None if gradient is None else gradient * tf.cast(factor, gradient.dtype)


def coarsest_product() -> str:
    """Returns a dtype with as many digits as the device keeps of a float32 product's factors."""
    if isinstance(tf.distribute.get_strategy(), tf.distribute.TPUStrategy):
        return "bfloat16"
    uses_tf32 = tf.config.experimental.tensor_float_32_execution_enabled()
    return "float16" if uses_tf32 and not blockwise.is_cpu_host() else "float32"
