"""Training that shows its progress and, after an interruption, goes on as if there was none."""

import json
import math
import sys
import time
import zipfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from layers_lib.examples import _output
from layers_lib.examples._program import ExampleError

History = list[dict[str, float]]


def train(
    model: Any,
    directory: Path,
    draw_epoch: Callable[[np.random.Generator], tuple[Any, Any]],
    *,
    validation: tuple[Any, Any],
    epochs: int,
    batch_size: int,
    seed: int,
) -> History:
    """Trains a compiled model from its last checkpoint, and returns each epoch's metrics.

    `draw_epoch` returns one epoch's inputs and targets, shuffled and augmented with the generator
    that it is given, which depends only on the seed and the epoch.
    """
    model.optimizer.build(model.trainable_variables)
    # Keras's own weight files leave out the state of the layers' seed generators.
    variables = [*model.variables, *model.optimizer.variables]
    checkpoint = directory / _output.CHECKPOINT
    history = _restore(checkpoint, variables) if checkpoint.exists() else []
    if history:
        print(f"Resuming after epoch {len(history)} of {epochs}.", flush=True)
    for epoch in range(len(history) + 1, epochs + 1):
        start = time.monotonic()
        progress = _Progress(f"Epoch {epoch}/{epochs}")
        logs = model.fit(
            *draw_epoch(np.random.default_rng([seed, epoch])),
            batch_size=batch_size,
            shuffle=False,
            validation_data=validation,
            callbacks=[progress],
            verbose=0,
        ).history
        metrics = {name: float(value) for name, (value,) in logs.items()}
        if not all(map(math.isfinite, metrics.values())):
            raise ExampleError(
                f"Training diverged in epoch {epoch}. Try a lower learning rate, in another "
                "--output_dir."
            )
        seconds = time.monotonic() - start
        history.append({**metrics, "seconds": seconds})
        _save(checkpoint, variables, history)
        progress.show(f"{seconds:.0f} s", metrics, final=True)
    return history


def _save(path: Path, variables: Sequence[Any], history: History) -> None:
    with _output.atomically(path) as partial:
        np.savez(partial, *[v.numpy() for v in variables], history=json.dumps(history))


def _restore(path: Path, variables: Sequence[Any]) -> History:
    try:
        with path.open("rb") as file, np.load(file) as saved:
            for index, variable in enumerate(variables):
                variable.assign(saved[f"arr_{index}"])
            history: History = json.loads(saved["history"].item())
    except (EOFError, KeyError, ValueError, zipfile.BadZipFile) as error:
        raise ExampleError(
            f"{path} is damaged or from another model. Delete it to start again."
        ) from error
    return history


class _Progress(keras.callbacks.Callback):
    """Rewrites one line on a terminal, and adds an occasional line to a log."""

    def __init__(self, title: str) -> None:
        super().__init__()
        self._title = title
        self._terminal = sys.stdout.isatty()
        self._shown_at = time.monotonic()

    def on_train_batch_end(self, batch: int, logs: Mapping[str, float]) -> None:
        if time.monotonic() - self._shown_at > (0.2 if self._terminal else 15):
            self.show(f"step {batch + 1}/{self.params['steps']}", logs)

    def show(self, status: str, metrics: Mapping[str, float], *, final: bool = False) -> None:
        values = (f"{name} {value:.4f}" for name, value in metrics.items())
        line = "  ".join([self._title, status, *values])
        if self._terminal:
            print(f"\r{line}\033[K", end="\n" if final else "", flush=True)
        else:
            print(line, flush=True)
        self._shown_at = time.monotonic()


def plot_curves(path: Path, history: History) -> None:
    """Draws each metric against the epoch, for training and validation."""
    from matplotlib.figure import Figure  # Optional: `_program.run` has checked that it is there.

    names = [name for name in history[0] if f"val_{name}" in history[0]]
    figure = Figure(figsize=(4.5 * len(names), 3.5), layout="constrained")
    epochs = range(1, len(history) + 1)
    for column, name in enumerate(names, start=1):
        axes = figure.add_subplot(1, len(names), column, xlabel="epoch", ylabel=name)
        for label, key in (("training", name), ("validation", f"val_{name}")):
            axes.plot(epochs, [row[key] for row in history], marker="o", label=label)
        axes.locator_params(axis="x", integer=True, min_n_ticks=1)
        axes.grid(alpha=0.3)
        axes.legend()
    with _output.atomically(path) as partial:
        figure.savefig(partial, dpi=120)
