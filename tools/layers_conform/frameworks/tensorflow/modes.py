"""TensorFlow's ways to run a subject: in a graph, under XLA, in `fit`, on replicas."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from layers_conform.cases.case import Values
from layers_conform.frameworks.tensorflow.tapes import weighted_sum
from layers_conform.seam.subject import Mode, Observed, Run, Tensors, Through
from layers_specs import Array


def graph(subject: Any) -> Run:
    return Through(subject, tf.function(subject.forward_and_backward), "in a graph")


def xla(subject: Any) -> Run:
    step = tf.function(subject.forward_and_backward, jit_compile=True)
    return Through(subject, step, "under XLA")


def _under_a_gpu_scope(subject: Any) -> Callable[[Tensors, Any], Tensors]:
    def step(tensors: Tensors, cotangents: Any) -> Tensors:
        with tf.device("/device:GPU:0"):
            return subject.forward_and_backward(tensors, cotangents)

    return step


def as_for_a_gpu(subject: Any) -> Run:
    """Runs the ops that a target chooses for a GPU. XLA ignores the scope, so none is needed."""
    return Through(subject, tf.function(_under_a_gpu_scope(subject), jit_compile=True))


def depends_on_the_device(subject: Any, cotangents: list[Array] | None) -> bool:
    """Whether the target traces other ops for a GPU than it does here."""

    def ops(step: Callable[[Tensors, Any], Tensors]) -> list[str]:
        traced = tf.function(step, jit_compile=True)
        graph = traced.get_concrete_function(subject.tensors(), given).graph
        return sorted(op.type for op in graph.get_operations())

    given = None if cotangents is None else [tf.constant(c) for c in cotangents]
    return ops(subject.forward_and_backward) != ops(_under_a_gpu_scope(subject))


COMPILED: dict[str, Mode] = {"in a graph": graph, "under XLA": xla}


def traced_once(subject: Any, symbolic: Tensors) -> Run:
    """Runs one graph, traced for the shapes of `symbolic`, whatever sizes it is then given."""
    specs = {key: tf.TensorSpec(each.shape, each.dtype) for key, each in symbolic.items()}
    traces: dict[bool, Any] = {}

    def step(tensors: Tensors, cotangents: Any) -> Tensors:
        wanted = cotangents is not None
        if wanted not in traces:
            like = wanted and [tf.TensorSpec([None] * c.shape.rank, c.dtype) for c in cotangents]
            function = tf.function(subject.forward_and_backward)
            traces[wanted] = function.get_concrete_function(specs, like or None)
        return dict(traces[wanted](tensors, cotangents))

    return Through(subject, step)


class _Trainee(keras.Model):
    """A model whose loss is `sum(outputs * cotangents)`, with a trainable offset on each input."""

    def __init__(self, subject: Any, outputs: list[Array]) -> None:
        super().__init__(name="model", autocast=False)
        self.apply = subject.apply
        self.layer = subject.object
        self.input_keys = tuple(subject.case.keys("float"))
        shapes = [subject.case.values[key].shape for key in self.input_keys]
        self.offsets = [self.add_weight(shape, "zeros") for shape in shapes]
        self.recorded = [self.add_weight(o.shape, "zeros", trainable=False) for o in outputs]
        self.built = True

    def call(self, batch: Any, training: bool | None = None) -> Any:
        tensors, cotangents = tf.nest.map_structure(lambda tensor: tensor[0], batch)
        for key, offset in zip(self.input_keys, self.offsets, strict=True):
            tensors[key] += offset
        outputs, _ = self.apply(tensors, training=None)
        for variable, output in zip(self.recorded, outputs, strict=True):
            variable.assign(tf.cast(output, variable.dtype))
        return tf.cast(weighted_sum(outputs, cotangents), tf.float32)[None]

    def compute_loss(self, x: Any, y: Any, y_pred: Any, *args: Any, **kwargs: Any) -> Any:
        return y_pred[0]  # Without the weights' regularizers.


class _Recorder(keras.optimizers.SGD):
    """An optimizer that leaves the weights alone and keeps their gradients."""

    def build(self, variables: list[Any]) -> None:
        super().build(variables)
        self.positions = {id(variable): index for index, variable in enumerate(variables)}
        self.kept = [self.add_variable_from_reference(v, "gradient") for v in variables]

    def apply(self, grads: list[Any], trainable_variables: list[Any]) -> None:
        for gradient, variable in zip(grads, trainable_variables, strict=True):
            if gradient is not None:
                self.gradient(variable).assign(tf.convert_to_tensor(gradient))

    def gradient(self, variable: Any) -> Any:
        return self.kept[self.positions[id(variable)]]


def fit(subject: Any) -> Run:
    """One step of a stock `model.fit`, from which the layer inherits `training`."""
    in_graph = graph(subject)

    def run(values: Values, cotangents: list[Array] | None) -> Observed:
        state = subject.state()
        if subject.case.spec.kind in ("loss", "metric"):
            return Observed([_fit_score(subject, values)], [None], state, {})
        rehearsal = in_graph(values, None)
        subject.restore_state()
        given = cotangents or [np.zeros(output.shape) for output in rehearsal.outputs]
        model, optimizer = _Trainee(subject, rehearsal.outputs), _Recorder(name="recorder")
        model.compile(optimizer, jit_compile=False)
        optimizer.build(model.trainable_variables)
        batch = tf.nest.map_structure(
            lambda t: tf.constant(t)[None], (subject.tensors(values), tuple(given))
        )
        model.fit(tf.data.Dataset.from_tensors((batch, tf.zeros(1))), verbose=0)
        sources = dict(zip(model.input_keys, model.offsets, strict=True))
        sources |= {key: subject.variables[key] for key in subject.trainable()}
        outputs = zip(model.recorded, rehearsal.outputs, strict=True)
        return Observed(
            outputs=[variable.numpy().astype(like.dtype) for variable, like in outputs],
            masks=rehearsal.masks,
            state=subject.state(),
            gradients={
                key: subject.as_in_the_spec(key, optimizer.gradient(v).numpy())
                for key, v in sources.items()
            },
        )

    return run


class _Predictor(keras.Model):
    """A model that predicts its input, with the mask that the case attaches to it."""

    def __init__(self, subject: Any) -> None:
        super().__init__(name="model", autocast=False)
        self.masked_arguments = subject.masked_arguments
        self.zero = self.add_weight((), "zeros")

    def call(self, tensors: Tensors) -> Any:
        shifted = {**tensors, "y_pred": tensors["y_pred"] + self.zero}
        return self.masked_arguments(shifted)["y_pred"]


def _fit_score(subject: Any, values: Values) -> Array:
    """Returns what `fit` logs for a loss or a metric given to `compile`."""
    tensors, model = subject.tensors(values), _Predictor(subject)
    if subject.case.spec.kind == "loss":
        name, scores = "loss", {"loss": subject.object}
    else:
        name, scores = subject.object.name, {"weighted_metrics": [subject.object]}
        scores["loss"] = lambda _, y_pred: tf.reduce_sum(y_pred, -1) * 0
    model.compile(keras.optimizers.SGD(0.0), jit_compile=False, **scores)
    weights = [tensors["sample_weight"]] if "sample_weight" in tensors else []
    batch = tf.data.Dataset.from_tensors((tensors, tensors["y_true"], *weights))
    return np.asarray(model.fit(batch, verbose=0).history[name][0], np.float32)


def on_replica(strategy: Any, replica: int, others: Values | None = None) -> Mode:
    """Runs on every replica and observes one. The rest get `others`, or the same inputs."""

    def mode(subject: Any) -> Run:
        distributed = tf.function(lambda *args: strategy.run(subject.forward_and_backward, args))

        def step(tensors: Tensors, cotangents: Any) -> Tensors:
            other = tensors if others is None else subject.tensors(others)
            inputs = strategy.experimental_distribute_values_from_function(
                lambda context: tensors if context.replica_id_in_sync_group == replica else other
            )
            results = strategy.experimental_local_results(distributed(inputs, cotangents))
            return dict(results[replica])

        return Through(subject, step)

    return mode
