"""The devices that `--strategy` names."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import keras

from layers_lib.examples.harness.program import ExampleError

OnStep = Callable[[dict[str, Any]], None]  # Takes the metrics so far.


@dataclasses.dataclass(frozen=True)
class Devices:
    """Those of one process, on which Keras's own `fit` runs.

    Attributes:
        scope: Models are made and trained inside it.
        replicas: How many share a batch.
        is_chief: Whether this process is the one that writes files.
    """

    scope: Callable[[], Any] = contextlib.nullcontext
    replicas: int = 1
    is_chief: bool = True

    def agree(self, number: int) -> bool:
        """Whether every process has the same `number`. All of them must ask."""
        return True

    def one_pass(self, model: Any, data: Any, size: int, train: bool, on_step: OnStep) -> Any:
        """Trains on each batch of `size` in turn, or scores it, and returns the metrics."""
        x, y, weights = keras.utils.unpack_x_y_sample_weight(data)
        report = keras.callbacks.LambdaCallback()
        report.on_train_batch_end = report.on_test_batch_end = lambda _, logs: on_step(logs)
        options = {"sample_weight": weights, "callbacks": [report], "verbose": 0}
        if not train:
            return model.evaluate(x, y, size, return_dict=True, **options)
        history = model.fit(x, y, size, shuffle=False, **options).history
        return {name: values[0] for name, values in history.items()}


def devices_for(strategy: str, tpu: str | None) -> Devices:
    backend = keras.backend.backend()
    if strategy == "default":
        return Devices()
    if backend == "tensorflow":
        from layers_lib.examples.harness import tf_distribute

        return tf_distribute.devices_for(strategy, tpu)
    if backend != "jax" or strategy == "multi-worker" or tpu not in (None, "", "local"):
        asked = f"--strategy={strategy}" + f" --tpu={tpu}" * bool(tpu)
        able = "tensorflow" if tpu or strategy == "multi-worker" else "jax"
        raise ExampleError(f"{asked} does not run on {backend}. Set KERAS_BACKEND={able}.")
    try:
        found = keras.distribution.list_devices("tpu" if strategy == "tpu" else None)
    except RuntimeError as error:
        raise ExampleError(
            "JAX sees no TPU. Run this on a TPU's own machine, after `pip install 'jax[tpu]'`."
        ) from error
    return Devices(keras.distribution.DataParallel(devices=found).scope, len(found))
