"""One run of an example, from its claim on the output directory to `metrics.json`."""

import contextlib
import dataclasses
import json
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from layers_lib.examples import _distribution, _output, _plots, _program, _training
from layers_lib.examples._program import ExampleError

MODEL, CURVES = "model.keras", "curves.png"


@dataclasses.dataclass(frozen=True)
class Experiment:
    """What one example adds to the rest.

    Attributes:
        name: The example's.
        data: All the arrays that it has read, which identify the run with the flags.
        compiled_model: With the next two, as in `_training.train`.
        finish: Takes the trained model, the history and the output directory. It writes `results`,
            and returns the held-out scores.
        summary: The last line that is printed, as a format string of those scores.
        results: The names of the files that `finish` writes.
        flags: Its own flags that decide the result.
    """

    name: str
    data: Sequence[Any]
    compiled_model: Callable[[], Any]
    draw_epoch: Callable[[np.random.Generator], Any]
    validation: Any
    finish: Callable[[Any, _training.History, Path], Mapping[str, Any]]
    summary: str
    results: Sequence[str] = ()
    flags: Sequence[Any] = ()


def carry_out(experiment: Experiment) -> None:
    """Trains, or resumes, or finds that the run has finished, and prints its scores."""
    checksum = 0
    for array in experiment.data:
        checksum = zlib.crc32(array.tobytes(), checksum)
    settings = {"example": experiment.name, "data": f"{checksum:08x}"}
    settings |= {f"--{f.name}": f.value for f in (*_program.DECIDING, *experiment.flags)}
    strategy = _distribution.make_strategy(_program.STRATEGY.value, _program.TPU.value)
    try:
        _carry_out(experiment, settings, strategy)
    except (tf.errors.UnavailableError, tf.errors.AbortedError, tf.errors.CancelledError) as error:
        raise ExampleError(
            "A worker was lost or has stopped. To resume, start them all with the same flags."
        ) from error


def _carry_out(experiment: Experiment, settings: Mapping[str, Any], strategy: Any) -> None:
    if not _distribution.workers_agree(strategy, zlib.crc32(json.dumps(settings).encode())):
        raise ExampleError("The workers differ in their flags or their data. Give them the same.")
    results = [MODEL, CURVES, *experiment.results]
    directory = Path(_program.OUTPUT_DIR.value).expanduser()
    is_chief = _distribution.is_chief(strategy)
    with _output.claim(directory, settings, results) if is_chief else contextlib.nullcontext():
        is_finished = all((directory / name).exists() for name in (_output.METRICS, *results))
        if not _distribution.workers_agree(strategy, is_finished):
            raise ExampleError(f"The workers see different {directory}. It must be shared.")
        if is_finished:
            print("This run has already finished.")
        else:
            model, history = _training.train(
                strategy,
                directory,
                experiment.compiled_model,
                experiment.draw_epoch,
                experiment.validation,
            )
            if is_chief:
                _finish(experiment, model, history, directory)
        if is_chief:
            scores = _output.read_json(directory / _output.METRICS)
            print(f"{experiment.summary.format(**scores)} Results are in {directory}.")


def _finish(
    experiment: Experiment, model: Any, history: _training.History, directory: Path
) -> None:
    with _output.atomically(directory / MODEL) as path:
        model.save(path)
    _plots.curves(directory / CURVES, history)
    metrics = {
        **experiment.finish(model, history, directory),
        "training_seconds": sum(epoch["seconds"] for epoch in history),
        "history": history,
    }
    _output.write_json(directory / _output.METRICS, metrics)  # Last: it marks the run as finished.
