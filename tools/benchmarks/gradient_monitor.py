"""Times `fit` with a `GradientMonitor` at its default, against the same `fit` without one."""

import functools
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
from absl import flags

import layers_lib as ll
from benchmarks import timing
from layers_lib.examples import shake_shake

EXAMPLES = flags.DEFINE_integer("examples", 12_800, "Images in an epoch.", lower_bound=1)
_EPOCHS = 2


def _mlp() -> Any:
    hidden = [keras.layers.Dense(512, "relu") for _ in range(2)]
    inputs = keras.Input((28, 28, 1)), keras.layers.Flatten()
    return keras.Sequential([*inputs, *hidden, keras.layers.Dense(10)])


def _rows(log_dir: str) -> Iterator[Sequence[str]]:
    rng = np.random.default_rng(0)
    data = (
        rng.random((EXAMPLES.value, 28, 28, 1), np.float32),
        rng.integers(10, size=EXAMPLES.value),
    )
    yield "Model", "Mode", "Plain", "With the monitor", "Cost"
    for name, make in (("MLP", _mlp), ("Shake-shake", lambda: shake_shake.build_model(48))):
        for mode, jit_compile in timing.MODES.items():

            def fit(callbacks: list[Any], make: Any = make, jit: bool = jit_compile) -> None:
                model, loss = make(), keras.losses.SparseCategoricalCrossentropy(from_logits=True)
                model.compile("adam", loss, jit_compile=jit)
                model.fit(*data, 128, _EPOCHS, verbose=0, callbacks=callbacks)

            fits = [functools.partial(fit, each) for each in ([], [ll.GradientMonitor(log_dir)])]
            plain, ours = timing.median_seconds(fits, timing.ROUNDS.value, warm_up=0)
            yield name, mode, f"{plain:.1f} s", f"{ours:.1f} s", f"{ours / plain - 1:+.1%}"


def main() -> None:
    with tempfile.TemporaryDirectory() as log_dir:
        timing.print_table(_rows(log_dir))


if __name__ == "__main__":
    flags.FLAGS.set_default("rounds", 3)
    timing.run(main)
