"""Training that, after an interruption, goes on as if there had been none."""

import contextlib
import dataclasses
import json
import math
import sys
import time
import zipfile
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
from absl.flags import FLAGS

from layers_lib.examples.harness.devices import Devices, devices_for
from layers_lib.examples.harness.directory import atomically, claimed, read_json, write_json
from layers_lib.examples.harness.program import ExampleError

History = list[dict[str, float]]

_CHECKPOINT, _METRICS = "checkpoint.npz", "metrics.json"
_DECIDING = ("seed", "epochs", "batch_size", "learning_rate", "train_examples")


@dataclasses.dataclass(frozen=True)
class Experiment:
    """What one example adds to the rest.

    Attributes:
        name: The example's.
        data: All the arrays that it has read, which identify the run with the flags.
        flags: The names of its own flags that decide the result.
        compiled_model: Builds and compiles a new model.
        draw_epoch: Returns one epoch's inputs and targets, shuffled and augmented with the
            generator that it is given, which depends only on the seed and the epoch.
        validation: The inputs and targets to score after each epoch.
        finish: Takes the trained model, the history and the output directory. It writes `results`,
            and returns the held-out scores.
        summary: The last line that is printed, as a format string of those scores.
        results: The names of the files that `finish` writes.
        scores_first: Whether the first epoch's metrics include `untrained_` ones of validation.
        saves_model: Whether to write `model.keras`.
    """

    name: str
    data: Sequence[Any]
    flags: Sequence[str]
    compiled_model: Callable[[], Any]
    draw_epoch: Callable[[np.random.Generator], Any]
    validation: Any
    finish: Callable[[Any, History, Path], Mapping[str, Any]]
    summary: str
    results: Sequence[str] = ()
    scores_first: bool = False
    saves_model: bool = True


def optimizer(examples: int, weight_decay: float) -> Any:
    """Returns AdamW, with a warm-up and a cosine decay over all the epochs of `examples` each."""
    steps = FLAGS.epochs * math.ceil(examples / FLAGS.batch_size)
    schedule = keras.optimizers.schedules.CosineDecay(
        0.0, steps - steps // 8, warmup_target=FLAGS.learning_rate, warmup_steps=steps // 8
    )
    return keras.optimizers.AdamW(schedule, weight_decay=weight_decay)


def carry_out(experiment: Experiment) -> None:
    """Trains, or resumes, or finds that the run has finished, and prints its scores."""
    checksum = zlib.crc32(b"".join(array.tobytes() for array in experiment.data))
    settings = {"example": experiment.name, "data": f"{checksum:08x}"}
    settings |= {f"--{name}": FLAGS[name].value for name in (*_DECIDING, *experiment.flags)}
    devices, directory = devices_for(FLAGS.strategy, FLAGS.tpu), Path(FLAGS.output_dir).expanduser()
    if FLAGS.batch_size % devices.replicas:
        raise ExampleError(
            f"--batch_size={FLAGS.batch_size} must be a multiple of the number of replicas, "
            f"{devices.replicas}."
        )
    if not devices.agree(zlib.crc32(json.dumps(settings).encode())):
        raise ExampleError("The workers differ in their flags or their data. Give them the same.")
    results = [
        _METRICS,
        "curves.png",
        *["model.keras"] * experiment.saves_model,
        *experiment.results,
    ]
    claim = claimed(directory, settings, [*results, _CHECKPOINT])
    with claim if devices.is_chief else contextlib.nullcontext():
        is_finished = all((directory / name).exists() for name in results)
        if not devices.agree(is_finished):
            raise ExampleError(f"The workers see different {directory}. It must be shared.")
        if is_finished:
            print("This run has already finished.")
        else:
            model, history = _train(experiment, devices, directory / _CHECKPOINT)
            if devices.is_chief:
                _finish(experiment, model, history, directory)
        if devices.is_chief:
            scores = read_json(directory / _METRICS)
            print(f"{experiment.summary.format(**scores)} Results are in {directory}.")


def _train(experiment: Experiment, devices: Devices, checkpoint: Path) -> tuple[Any, History]:
    keras.utils.set_random_seed(FLAGS.seed)
    with devices.scope():
        model = experiment.compiled_model()
        print(f"Training {model.count_params():,} weights.", flush=True)
        variables = _state_of(model)
        history = _restore(checkpoint, variables) if checkpoint.exists() else []
        if not devices.agree(len(history)):
            raise ExampleError(f"The workers see different {checkpoint}. It must be shared.")
        if history:
            print(f"Resuming after epoch {len(history)} of {FLAGS.epochs}.", flush=True)
        for epoch in range(len(history) + 1, FLAGS.epochs + 1):
            history.append(_one_epoch(experiment, devices, model, epoch))
            if devices.is_chief:
                _save(checkpoint, variables, history)
            shown = "  ".join(f"{name} {value:.4f}" for name, value in history[-1].items())
            print(f"Epoch {epoch}/{FLAGS.epochs}  {shown}", flush=True)
    if FLAGS.strategy == "default":
        return model, history
    plain = experiment.compiled_model()  # Scoring or saving the other would need every replica.
    for copy, variable in zip(_state_of(plain), variables, strict=True):
        copy.assign(variable.numpy())
    return plain, history


def _one_pass(devices: Devices, model: Any, data: Any, title: str, *, train: bool) -> Any:
    from tqdm import tqdm

    count = len(keras.tree.flatten(data)[0])
    if count < devices.replicas:
        raise ExampleError(f"{count} examples are too few for {devices.replicas} replicas.")
    count -= count % devices.replicas  # Keras gives the replicas equal weight.
    data, steps = keras.tree.map_structure(lambda x: x[:count], data), count / FLAGS.batch_size
    pause = 0.2 if sys.stdout.isatty() else 15  # Seconds between lines, which a log keeps.
    with tqdm(None, title, math.ceil(steps), False, sys.stdout, mininterval=pause) as bar:

        def on_step(logs: dict[str, Any]) -> None:
            bar.set_postfix({name: float(value) for name, value in logs.items()}, refresh=False)
            bar.update()

        return devices.one_pass(model, data, FLAGS.batch_size, train, on_step)


def _one_epoch(experiment: Experiment, devices: Devices, model: Any, epoch: int) -> Any:
    def scores(prefix: str) -> dict[str, float]:
        found = _one_pass(devices, model, experiment.validation, "Validation", train=False)
        return {f"{prefix}_{name}": value for name, value in found.items()}

    start = time.monotonic()
    metrics = scores("untrained") if experiment.scores_first and epoch == 1 else {}
    data = experiment.draw_epoch(np.random.default_rng([FLAGS.seed, epoch]))
    metrics |= _one_pass(devices, model, data, f"Epoch {epoch}/{FLAGS.epochs}", train=True)
    metrics |= scores("val")
    if not all(map(math.isfinite, metrics.values())):
        raise ExampleError(
            f"Training diverged in epoch {epoch}. Try a lower learning rate, in another "
            "--output_dir."
        )
    return metrics | {"seconds": time.monotonic() - start}


def _state_of(model: Any) -> list[Any]:
    """Keras's own weight files leave out the state of the layers' seed generators."""
    model.optimizer.build(model.trainable_variables)
    return [*model.variables, *model.optimizer.variables]


def _save(path: Path, variables: Sequence[Any], history: History) -> None:
    with atomically(path) as partial:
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


def _finish(experiment: Experiment, model: Any, history: History, directory: Path) -> None:
    if experiment.saves_model:
        with atomically(directory / "model.keras") as path:
            model.save(path)
    _draw_curves(directory / "curves.png", history)
    metrics = {
        **experiment.finish(model, history, directory),
        "training_seconds": sum(epoch["seconds"] for epoch in history),
        "history": history,
    }
    write_json(directory / _METRICS, metrics)  # Last: it marks the run as finished.


def _draw_curves(path: Path, history: History) -> None:
    """Draws each metric against the epoch, for training and validation."""
    from matplotlib.figure import Figure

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
    with atomically(path) as partial:
        figure.savefig(partial, dpi=120)
