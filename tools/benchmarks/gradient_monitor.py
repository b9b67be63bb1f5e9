"""Times the steps of `fit` with a `GradientMonitor` at its default, against steps without it."""

import functools
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
from absl import flags

import layers_lib as ll
from benchmarks import records, timing
from layers_lib.examples import shake_shake

_BATCH = 128


def _mlp() -> Any:
    hidden = [keras.layers.Dense(512, "relu") for _ in range(2)]
    inputs = keras.Input((28, 28, 1)), keras.layers.Flatten()
    return keras.Sequential([*inputs, *hidden, keras.layers.Dense(10)])


# Each with the steps that are timed in an epoch.
_MODELS: dict[str, tuple[Callable[[], Any], int]] = {
    "MLP": (_mlp, 200),
    "Shake-shake": (functools.partial(shake_shake.build_model, 48), 20),
}
_USUAL_EPOCH = 400  # Steps: about Fashion-MNIST's.


class _EveryOtherStep(ll.GradientMonitor):
    """Leaves odd steps to the stock function. Whole `fit`s in turn differ by more than the cost."""

    def __init__(self, log_dir: str) -> None:
        super().__init__(log_dir)
        self.starts: list[float] = []

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self.starts.append(time.perf_counter())
        if batch % 2 == 0:
            super().on_train_batch_begin(batch, logs)


def _step_seconds(model: Any, steps: int, log_dir: str, *, jit_compile: bool) -> Any:
    """Returns `[epoch, step]`, without the epoch that compiles."""
    rng, count, epochs = np.random.default_rng(0), (steps + 1) * _BATCH, timing.ROUNDS.value + 1
    data = rng.random((count, 28, 28, 1), np.float32), rng.integers(10, size=count)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile("adam", loss, jit_compile=jit_compile)
    monitor = _EveryOtherStep(log_dir)
    model.fit(*data, _BATCH, epochs, verbose=0, callbacks=[monitor])
    return np.diff(np.reshape(monitor.starts, (epochs, steps + 1)))[1:]


def _rows() -> Iterator[records.Row]:
    for name, (make, steps) in _MODELS.items():
        for mode, jit_compile in timing.MODES.items():
            with tempfile.TemporaryDirectory() as log_dir:
                seconds = _step_seconds(make(), steps, log_dir, jit_compile=jit_compile)
            plain = seconds[:, 1::2]
            ratios = seconds[:, ::2] / plain
            logged, monitored = np.median(ratios[:, 0]), np.median(ratios[:, 1:])
            yield {
                "model": name,
                "mode": mode,
                "plain step, ms": 1e3 * np.median(plain),
                "monitored": monitored,
                "logged": logged,
                "epoch": monitored + (logged - monitored) / _USUAL_EPOCH,
            }


if __name__ == "__main__":
    flags.FLAGS.set_default("rounds", 6)
    timing.run(_rows)
