"""TensorFlow, behind the seam."""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import keras
import numpy as np
import tensorflow as tf

from layers_conform.cases.case import Axis, Values
from layers_conform.frameworks.keras.subject import KerasSubject
from layers_conform.frameworks.tensorflow import environment, modes, tapes
from layers_conform.frameworks.tensorflow.kit import TensorFlowKit
from layers_conform.frameworks.tensorflow.laws import TapeTraining
from layers_conform.seam import snippets
from layers_conform.seam.framework import Framework, Penalty
from layers_conform.seam.subject import Call, Run, Subject, Tensors, Through
from layers_specs import Array, Kit

_TRANSFORMS = re.compile(r"Conv\dD|Conv2d|FFT")
_WRAPPINGS = {"in a graph": "@tf.function", "under XLA": "@tf.function(jit_compile=True)"}


class TensorFlow(Framework):
    name = "tensorflow"
    native_subject = KerasSubject
    compiled = modes.COMPILED
    probe_training = TapeTraining
    drops_assertions = ("under XLA",)
    refusals = (ValueError, tf.errors.InvalidArgumentError)
    cannot_compile = (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError)
    forms: ClassVar = {
        "NumPy arrays": np.array,
        "float64 NumPy arrays": lambda x: x.astype(float if x.dtype.kind == "f" else x.dtype),
        "variables": tf.Variable,
        "Keras variables": lambda x: keras.Variable(x, dtype=x.dtype.name),
        "nested lists": np.ndarray.tolist,
    }

    def existing_device(self, name: str) -> str:
        return environment.existing_device(name)

    @contextlib.contextmanager
    def checking(self, device: Any) -> Iterator[None]:
        # An error inside `tf.map_fn` leaves a setting in this scope, which breaks strategies.
        v1 = tf.compat.v1
        own_scope = v1.variable_scope(v1.get_variable_scope(), auxiliary_name_scope=False)
        with own_scope, tf.device(device), environment.tensor_float_32(False):
            yield

    def tensor(self, array: Array) -> Any:
        return tf.constant(array)

    def is_tensor(self, value: Any) -> bool:
        return bool(tf.is_tensor(value))

    def array(self, tensor: Any) -> Array:
        return tapes.to_numpy(tensor)

    def forward_and_backward(
        self,
        subject: Subject,
        tensors: Tensors,
        cotangents: list[Any] | None,
        between: Callable[[], Any] | None = None,
    ) -> Tensors:
        if cotangents is None:
            outputs, masks = subject.apply(tensors, training=subject.case.training)
            return {"outputs": outputs, "masks": masks, "gradients": {}}
        with tf.GradientTape() as tape:
            tape.watch([tensors[key] for key in subject.case.keys("float")])
            outputs, masks = subject.apply(tensors, training=subject.case.training)
            total = tapes.weighted_sum(outputs, cotangents)
            if between:
                between()
        gradients = tapes.gradients_of(tape, total, subject.sources(tensors))
        return {"outputs": outputs, "masks": masks, "gradients": gradients}

    def penalty_gradients(self, subject: Subject, penalty: Penalty) -> Tensors:
        return tapes.penalty_gradients(subject, penalty, subject.tensors(), subject.apply)

    def convolves(self, subject: Subject) -> bool:
        with contextlib.suppress(Exception):  # What cannot be traced gets no allowance.
            traced = tf.function(subject.forward_and_backward)
            graph = traced.get_concrete_function(subject.tensors(), None).graph.as_graph_def()
            nodes = [*graph.node, *(node for f in graph.library.function for node in f.node_def)]
            return any(_TRANSFORMS.search(node.op) for node in nodes)
        return False

    @contextlib.contextmanager
    def global_seed(self, seed: int) -> Iterator[None]:
        tf.random.set_seed(seed)
        try:
            yield
        finally:
            tf.random.set_seed(None)

    def on_any_batch(self, subject: Any, batch: Axis) -> dict[str, Run]:
        run = modes.traced_once(subject, subject.symbolic_inputs({batch}))
        return {"with an unknown batch size": run}

    def successive(
        self, subject: Subject, run: Run, cotangents: list[Array], count: int
    ) -> Callable[[Values], list[tuple[list[Array], Values]]]:
        """All the calls are one loop of a graph."""
        assert isinstance(run, Through)
        step: Any = run.step
        given, keys = [*map(tf.constant, cotangents)], subject.case.keys("float")

        @tf.function(autograph=False)
        def loop(tensors: Tensors) -> Any:
            def wanted(result: Tensors) -> Any:
                return result["outputs"], {key: result["gradients"][key] for key in keys}

            like = wanted(step.get_concrete_function(tensors, given).structured_outputs)
            return tf.map_fn(
                lambda _: wanted(step(tensors, given)),
                tf.range(count),
                fn_output_signature=tf.nest.map_structure(lambda x: x.dtype, like),
                parallel_iterations=1,
            )

        def calls(inputs: Values) -> list[tuple[list[Array], Values]]:
            outputs, gradients = tf.nest.map_structure(np.asarray, loop(subject.tensors(inputs)))
            return [
                ([each[i] for each in outputs], {k: g[i] for k, g in gradients.items()})
                for i in range(count)
            ]

        return calls

    def kit(self) -> Kit:
        return TensorFlowKit()

    def names(self) -> dict[str, Any]:
        return {"tf": tf}

    def source(self, subject: Subject, call: Call) -> list[str]:
        def constant(array: Array, dtype: str) -> str:
            return f"tf.cast(np.array({snippets.literal(array)}), {dtype!r})"

        names = snippets.identifiers(call.inputs)
        setup, expression = subject.source(names)
        lines = ["import tensorflow as tf"]
        for key, value in call.inputs.items():
            lines.append(f"{names[key]} = {constant(value, subject.typed(key, value).dtype.name)}")
        listed = ", ".join(names.values())
        lines += [*setup, "", *filter(None, [_WRAPPINGS.get(call.way)]), f"def run({listed}):"]
        if call.cotangents is None:
            return [*lines, f"    return {expression}", "", f"print(run({listed}))"]
        floats = f"[{', '.join(names[key] for key in subject.case.keys('float'))}]"
        weights = " + layer.trainable_weights" if subject.variables else ""
        incoming = ", ".join(constant(each, "float64") for each in call.cotangents)
        return [
            *lines,
            "    with tf.GradientTape() as tape:",
            f"        tape.watch({floats})",
            f"        outputs = tf.nest.flatten({expression})",
            f"        pairs = zip(outputs, [{incoming}])",
            "        total = sum(tf.reduce_sum(tf.cast(y, 'float64') * dy) for y, dy in pairs)",
            f"    return outputs, tape.gradient(total, {floats}{weights})",
            "",
            f"print(run({listed}))",
        ]
