"""Writes gradients as TensorBoard's histograms and scalars."""

import time
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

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
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        if self._file is None:
            self._file = EventFileWriter(self._directory)
            weakref.finalize(self, self._file.close)  # It has a thread.

    def last_step(self) -> int:
        """The highest step at which the directory has gradients, or -1."""
        from tensorboard.backend.event_processing import event_file_loader, io_wrapper
        from tensorboard.compat.proto.event_pb2 import Event

        paths = filter(
            io_wrapper.IsSummaryEventsFile, io_wrapper.ListDirectoryAbsolute(self._directory)
        )
        files = map(event_file_loader.RawEventFileLoader, paths)
        ours = (each for file in files for each in file.Load() if _GLOBAL_NORM.encode() in each)
        return max((Event.FromString(each).step for each in ours), default=-1)

    def write(self, names: Sequence[str], step: Any, *gradients: Any) -> None:
        """Writes NumPy arrays."""
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.util.tensor_util import make_tensor_proto

        event, squares = Event(wall_time=time.time(), step=int(step)), 0.0

        def add(tag: str, value: Any, metadata: Any) -> None:
            event.summary.value.add(tag=tag, tensor=make_tensor_proto(value), metadata=metadata)

        with np.errstate(over="ignore"):
            for name, gradient in zip(names, gradients, strict=True):
                buckets, square = _summarized(gradient)
                squares += square
                add(f"gradients/{name}", buckets, self._histogram)
                add(f"gradient_norm/{name}", np.float32(np.sqrt(square)), self._scalar)
            add(_GLOBAL_NORM, np.float32(np.sqrt(squares)), self._scalar)
        self.open()
        self._file.add_event(event)
        self._file.flush()


def _summarized(gradient: Any) -> tuple[Any, Any]:
    """Returns `(left, right, count)` rows of the finite entries, and the sum of all squares.

    TensorBoard's own histogram would take 240 bytes for each entry, and has no place for NaN.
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
