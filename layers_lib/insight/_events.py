"""Writes gradients as TensorBoard's histograms and scalars."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

_BUCKETS = 30
_GLOBAL_NORM = "global_gradient_norm"


class GradientWriter:
    """Writes to one directory. Making one needs the `tensorboard` package, and writes nothing."""

    def __init__(self, directory: str) -> None:
        try:
            from tensorboard.plugins.histogram import metadata as histograms
            from tensorboard.plugins.scalar import metadata as scalars
        except ImportError as error:
            raise ImportError(
                "`GradientMonitor` needs TensorBoard, which is the extra `tensorboard`: "
                "pip install tensorboard"
            ) from error
        self._histogram, self._scalar = (
            plugin.create_summary_metadata(None, None) for plugin in (histograms, scalars)
        )
        self._directory = directory
        self._file: Any = None

    def open(self) -> None:
        if self._file is None:
            with tf.init_scope():
                self._file = tf.summary.create_file_writer(self._directory)

    def last_step(self) -> int:
        """The highest step at which the directory has gradients, or -1."""
        from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader

        names = [name for name in tf.io.gfile.listdir(self._directory) if "tfevents" in name]
        files = (RawEventFileLoader(os.path.join(self._directory, name)) for name in names)
        ours = (each for file in files for each in file.Load() if _GLOBAL_NORM.encode() in each)
        return max((tf.compat.v1.Event.FromString(each).step for each in ours), default=-1)

    def write(self, gradients: Mapping[str, Any], step: Any) -> None:
        """Writes dense gradients, in eager mode or in a graph."""
        self.open()
        step, squares = tf.cast(step, tf.int64), tf.zeros((), tf.float64)
        with self._file.as_default(), tf.summary.record_if(True):
            for name, gradient in gradients.items():
                buckets, square = tf.numpy_function(_summarized, [gradient], [tf.float64] * 2)
                squares += square
                tf.summary.write(f"gradients/{name}", buckets, step, self._histogram)
                self._write_root(f"gradient_norm/{name}", square, step)
            self._write_root(_GLOBAL_NORM, squares, step)
        self._file.flush()

    def _write_root(self, tag: str, square: Any, step: Any) -> None:
        tf.summary.write(tag, tf.cast(tf.sqrt(square), tf.float32), step, self._scalar)


def _summarized(gradient: Any) -> tuple[Any, Any]:
    """Returns `(left, right, count)` rows of the finite entries, and the sum of all squares.

    `tf.summary.histogram` would take 240 bytes for each entry, and has no place for NaN.
    """
    values = np.asarray(gradient, np.float64).ravel()
    with np.errstate(all="ignore"):
        square = np.einsum("i,i", values, values)
    if not np.isfinite(square):
        values = values[np.isfinite(values)]
    low, high = (values.min(), values.max()) if values.size else (0.0, 0.0)
    edges = np.linspace(low, high, _BUCKETS + 1)
    if (np.diff(edges) > 0).all():
        counts = np.histogram(values, _BUCKETS, (low, high))[0]
    else:  # TensorBoard's form for a single value.
        counts = np.array([0] * (_BUCKETS - 1) + [values.size])
    return np.stack([edges[:-1], edges[1:], counts], 1), square
