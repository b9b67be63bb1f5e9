"""Times `fit` with a `GradientMonitor` at its default, against the same `fit` without one."""

import functools
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
from absl import flags

import layers_lib as ll
from benchmarks import timing
from layers_lib.examples import shake_shake

_BATCH = 128


def _mlp() -> Any:
    hidden = [keras.layers.Dense(512, "relu") for _ in range(2)]
    inputs = keras.Input((28, 28, 1)), keras.layers.Flatten()
    return keras.Sequential([*inputs, *hidden, keras.layers.Dense(10)])


# Each with its steps in an epoch. Fewer steps make the one that is logged weigh more.
_MODELS = {"MLP": (_mlp, 400), "Shake-shake": (functools.partial(shake_shake.build_model, 48), 25)}

MODELS = flags.DEFINE_multi_enum("model", list(_MODELS), list(_MODELS), "What to train.")


def _epoch(model: Any, data: Any, callbacks: list[Any], *, jit_compile: bool) -> Callable[[], Any]:
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile("adam", loss, jit_compile=jit_compile)
    return lambda: model.fit(*data, _BATCH, verbose=0, callbacks=callbacks)


def _rows(log_dir: str) -> Iterator[Sequence[str]]:
    rng = np.random.default_rng(0)
    yield "Model", "Mode", "Plain epoch", "Cost", "Quartiles", "First epoch: plain / monitored"
    for name in MODELS.value:
        make, steps = _MODELS[name]
        count = steps * _BATCH
        data = rng.random((count, 28, 28, 1), np.float32), rng.integers(10, size=count)
        for mode, jit_compile in timing.MODES.items():
            sides = [], [ll.GradientMonitor(log_dir)]
            epochs = [_epoch(make(), data, side, jit_compile=jit_compile) for side in sides]
            turn = functools.partial(timing.median_seconds, epochs, 1, warm_up=0)
            first = " / ".join(f"{seconds:.1f} s" for seconds in turn())
            plain, ours = np.transpose([turn() for _ in range(timing.ROUNDS.value)])
            low, cost, high = np.quantile(ours / plain - 1, [0.25, 0.5, 0.75])
            spread = f"{low:+.1%} to {high:+.1%}"
            yield name, mode, f"{np.median(plain):.1f} s", f"{cost:+.1%}", spread, first


def main() -> None:
    with tempfile.TemporaryDirectory() as log_dir:
        timing.print_table(_rows(log_dir))


if __name__ == "__main__":
    flags.FLAGS.set_default("rounds", 9)
    timing.run(main)
