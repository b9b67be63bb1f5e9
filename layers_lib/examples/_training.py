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

from layers_lib.examples import _distribution, _output, _program
from layers_lib.examples._program import ExampleError

History = list[dict[str, float]]


def optimizer(examples: int, weight_decay: float) -> Any:
    """Returns AdamW, with a warm-up and a cosine decay over all the epochs of `examples` each."""
    steps = _program.EPOCHS.value * math.ceil(examples / _program.BATCH_SIZE.value)
    warmup = steps // 8
    schedule = keras.optimizers.schedules.CosineDecay(
        0.0, steps - warmup, warmup_target=_program.LEARNING_RATE.value, warmup_steps=warmup
    )
    return keras.optimizers.AdamW(schedule, weight_decay=weight_decay)


def train(
    strategy: Any,
    directory: Path,
    compiled_model: Callable[[], Any],
    draw_epoch: Callable[[np.random.Generator], Any],
    validation: Any,
) -> tuple[Any, History]:
    """Trains from the last checkpoint, and returns the model and each epoch's metrics.

    Args:
        strategy: Where to train. The model that is returned belongs to none.
        directory: Holds the checkpoint, which only the chief writes.
        compiled_model: Builds and compiles a new model.
        draw_epoch: Returns one epoch's inputs and targets, shuffled and augmented with the
            generator that it is given, which depends only on the seed and the epoch.
        validation: The inputs and targets to score after each epoch.
    """
    epochs, seed = _program.EPOCHS.value, _program.SEED.value
    keras.utils.set_random_seed(seed)
    with strategy.scope():
        model, variables = _with_variables(compiled_model())
    loop = _distribution.Loop(strategy, model, _program.BATCH_SIZE.value)
    print(f"Training {model.count_params():,} weights.", flush=True)
    checkpoint = directory / _output.CHECKPOINT
    history = _restore(checkpoint, variables) if checkpoint.exists() else []
    if not _distribution.workers_agree(strategy, len(history)):
        raise ExampleError(f"The workers see different {checkpoint}. Give them a shared directory.")
    if history:
        print(f"Resuming after epoch {len(history)} of {epochs}.", flush=True)
    for epoch in range(len(history) + 1, epochs + 1):
        start, progress = time.monotonic(), _Progress(f"Epoch {epoch}/{epochs}")
        with strategy.scope():
            metrics = loop.train(draw_epoch(np.random.default_rng([seed, epoch])), progress.on_step)
            metrics |= {f"val_{name}": value for name, value in loop.evaluate(validation).items()}
        if not all(map(math.isfinite, metrics.values())):
            raise ExampleError(
                f"Training diverged in epoch {epoch}. Try a lower learning rate, in another "
                "--output_dir."
            )
        seconds = time.monotonic() - start
        history.append({**metrics, "seconds": seconds})
        if _distribution.is_chief(strategy):
            _save(checkpoint, variables, history)
        progress.show(f"{seconds:.0f} s", metrics, final=True)
    if _program.STRATEGY.value == "default":
        return model, history
    # Scoring or saving a distributed model would need every worker.
    plain, copies = _with_variables(compiled_model())
    for copy, variable in zip(copies, variables, strict=True):
        copy.assign(variable.numpy())
    return plain, history


def _with_variables(model: Any) -> tuple[Any, list[Any]]:
    """Keras's own weight files leave out the state of the layers' seed generators."""
    model.optimizer.build(model.trainable_variables)
    return model, [*model.variables, *model.optimizer.variables]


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


class _Progress:
    """Rewrites one line on a terminal, and adds an occasional line to a log."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._terminal = sys.stdout.isatty()
        self._shown_at = time.monotonic()

    def on_step(self, number: int, steps: int, logs: Mapping[str, float]) -> None:
        if time.monotonic() - self._shown_at > (0.2 if self._terminal else 15):
            self.show(f"step {number}/{steps}", logs)

    def show(self, status: str, metrics: Mapping[str, float], *, final: bool = False) -> None:
        values = (f"{name} {float(value):.4f}" for name, value in metrics.items())
        line = "  ".join([self._title, status, *values])
        if self._terminal:
            print(f"\r{line}\033[K", end="\n" if final else "", flush=True)
        else:
            print(line, flush=True)
        self._shown_at = time.monotonic()
