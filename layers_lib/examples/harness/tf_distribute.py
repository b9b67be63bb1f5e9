"""`--strategy` on TensorFlow. A strategy must be made before any op runs."""

import contextlib
import dataclasses
import functools
import json
import os
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from layers_lib.examples.harness.devices import Devices, OnStep
from layers_lib.examples.harness.program import ExampleError


def devices_for(name: str, tpu: str | None) -> Devices:
    if name == "multi-worker":
        strategy = _multi_worker()
        is_chief = bool(strategy.extended.should_checkpoint)
        return _Workers(
            functools.partial(_scope, strategy), strategy.num_replicas_in_sync, is_chief, strategy
        )
    if name == "tpu":
        strategy = _on_a_tpu(tpu)
    elif tf.config.get_visible_devices("GPU"):
        strategy = tf.distribute.MirroredStrategy()
    else:
        cpus = [device.name for device in tf.config.list_logical_devices("CPU")]
        strategy = tf.distribute.MirroredStrategy(cpus, tf.distribute.ReductionToOneDevice())
    return Devices(strategy.scope, strategy.num_replicas_in_sync)


def _on_a_tpu(address: str | None) -> Any:
    try:
        resolver = tf.distribute.cluster_resolver.TPUClusterResolver(tpu=address)
        tf.config.experimental_connect_to_cluster(resolver)
        tf.tpu.experimental.initialize_tpu_system(resolver)
    except (ImportError, RuntimeError, ValueError, tf.errors.OpError) as error:
        raise ExampleError(
            f"Cannot use the TPU at --tpu={address}: {error} The `tensorflow` wheel cannot drive "
            "one: set KERAS_BACKEND=jax, or install `tensorflow-tpu`."
        ) from error
    return tf.distribute.TPUStrategy(resolver)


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


@dataclasses.dataclass(frozen=True)
class _Workers(Devices):
    """Keras's `fit` fails on several workers, even with stock layers. Its steps do not."""

    strategy: Any = None

    def agree(self, number: int) -> bool:
        own = self.strategy.experimental_distribute_values_from_function(
            lambda _: tf.constant([number], tf.int64)
        )
        with self.scope():
            return bool(tf.reduce_all(self.strategy.gather(own, axis=0) == number))

    def one_pass(self, model: Any, data: Any, size: int, train: bool, on_step: OnStep) -> Any:
        step = _traced(self.strategy, model.train_step if train else model.test_step)
        count = len(keras.tree.flatten(data)[0])
        model.reset_metrics()
        for start in range(0, count, size):
            step(self._shares(data, start, min(size, count - start) // self.replicas))
            on_step({})
        return {name: float(value) for name, value in model.get_metrics_result().items()}

    def _shares(self, data: Any, start: int, size: int) -> Any:
        def share(context: Any) -> Any:
            first = start + context.replica_id_in_sync_group * size
            return tf.nest.map_structure(lambda x: tf.constant(x[first : first + size]), data)

        return self.strategy.experimental_distribute_values_from_function(share)


@functools.lru_cache(2)
def _traced(strategy: Any, step: Any) -> Any:
    def everywhere(batch: Any) -> None:
        strategy.run(step, (batch,))

    return tf.function(everywhere, reduce_retracing=True, autograph=False)


@contextlib.contextmanager
def _scope(strategy: Any) -> Iterator[None]:
    try:
        with strategy.scope():
            yield
    except (tf.errors.UnavailableError, tf.errors.AbortedError, tf.errors.CancelledError) as error:
        raise ExampleError(
            "A worker was lost or has stopped. To resume, start them all with the same flags."
        ) from error
