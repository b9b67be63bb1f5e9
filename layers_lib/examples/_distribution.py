"""The strategy that `--strategy` names, and a training loop that works under each.

Keras's `fit` fails under `MultiWorkerMirroredStrategy`, even with stock layers. Its `train_step`
and `test_step` do not, so the loop gives those to `strategy.run`.
"""

import json
import os
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from layers_lib.examples._program import ExampleError

Logs = Mapping[str, Any]


def make_strategy(name: str, tpu: str | None = None) -> Any:
    """Returns the strategy. It must be made before TensorFlow runs any op."""
    if name == "mirrored":
        if tf.config.get_visible_devices("GPU"):
            return tf.distribute.MirroredStrategy()
        cpus = [device.name for device in tf.config.list_logical_devices("CPU")]
        return tf.distribute.MirroredStrategy(cpus, tf.distribute.ReductionToOneDevice())
    if name == "multi-worker":
        return _multi_worker()
    if name == "tpu":
        try:
            resolver = tf.distribute.cluster_resolver.TPUClusterResolver(tpu=tpu)
            tf.config.experimental_connect_to_cluster(resolver)
            tf.tpu.experimental.initialize_tpu_system(resolver)
        except (ImportError, RuntimeError, ValueError, tf.errors.OpError) as error:
            raise ExampleError(f"Cannot use the TPU at --tpu={tpu}: {error}") from error
        return tf.distribute.TPUStrategy(resolver)
    return tf.distribute.get_strategy()


def _multi_worker() -> Any:
    given = os.environ.get("TF_CONFIG")
    try:
        config = json.loads(given or "")
        config["cluster"][config["task"]["type"]][int(config["task"]["index"])]
        return tf.distribute.MultiWorkerMirroredStrategy()
    except (LookupError, TypeError, ValueError) as error:
        example = {
            "cluster": {"worker": ["a:2222", "b:2222"]},
            "task": {"type": "worker", "index": 0},
        }
        raise ExampleError(
            "--strategy=multi-worker needs the cluster and this task in TF_CONFIG, as in "
            f"'{json.dumps(example)}'. Received: TF_CONFIG={given!r}"
        ) from error


def is_chief(strategy: Any) -> bool:
    """Whether this process is the one that writes files."""
    return not spans_processes(strategy) or bool(strategy.extended.should_checkpoint)


def spans_processes(strategy: Any) -> bool:
    return isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy)


def workers_agree(strategy: Any, number: int) -> bool:
    """Whether every worker has the same `number`. All of them must ask."""
    if not spans_processes(strategy):
        return True
    own = strategy.experimental_distribute_values_from_function(
        lambda _: tf.constant([number], tf.int64)
    )
    return bool(tf.reduce_all(strategy.gather(own, axis=0) == number))


class Loop:
    """Runs a model that was built and compiled under `strategy`, on global batches."""

    def __init__(self, strategy: Any, model: Any, batch_size: int) -> None:
        self._strategy, self._model, self._batch_size = strategy, model, batch_size
        if batch_size % strategy.num_replicas_in_sync:
            raise ExampleError(
                f"--batch_size={batch_size} must be a multiple of the number of replicas, "
                f"{strategy.num_replicas_in_sync}."
            )
        self._train, self._test = map(self._traced, (model.train_step, model.test_step))

    def _traced(self, step: Callable[[Any], Logs]) -> Any:
        def everywhere(batch: Any) -> Any:
            return self._strategy.experimental_local_results(self._strategy.run(step, (batch,)))[0]

        compiled = self._model.jit_compile and self._strategy.num_replicas_in_sync == 1
        return tf.function(everywhere, jit_compile=compiled, reduce_retracing=True, autograph=False)

    def train(self, data: Any, on_step: Callable[[int, int, Logs], None]) -> dict[str, float]:
        """Takes a step on each batch of `data`, and returns the metrics over all replicas.

        Every worker must be given the same arrays. `on_step` gets this step's number, the number
        of steps, and the metrics of one replica.
        """
        return self._run(self._train, data, on_step)

    def evaluate(self, data: Any) -> dict[str, float]:
        return self._run(self._test, data, lambda *_: None)

    def _run(self, step: Any, data: Any, on_step: Callable[..., None]) -> dict[str, float]:
        replicas, count = self._strategy.num_replicas_in_sync, len(tf.nest.flatten(data)[0])
        if count < replicas:
            raise ExampleError(f"{count} examples are too few for {replicas} replicas.")
        # Keras gives the replicas equal weight, so their shares must be equal.
        starts = range(0, count - count % replicas, self._batch_size)
        self._model.reset_metrics()
        for number, start in enumerate(starts, 1):
            share = min(self._batch_size, count - start) // replicas
            on_step(number, len(starts), step(self._shares(data, start, share)))
        return {name: float(value) for name, value in self._model.get_metrics_result().items()}

    def _shares(self, data: Any, start: int, size: int) -> Any:
        def share(context: Any) -> Any:
            first = start + context.replica_id_in_sync_group * size
            return tf.nest.map_structure(lambda x: tf.constant(x[first : first + size]), data)

        return self._strategy.experimental_distribute_values_from_function(share)
