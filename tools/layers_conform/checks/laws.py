"""Checks of higher-order specs: the wrapped probe blocks against the same blocks, plain."""

import dataclasses
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from layers_conform.cases.precision import largest
from layers_conform.running.instance import gradients_of, to_numpy
from layers_conform.trial import Trial
from layers_specs import Array

_SHAPE = (3, 4, 6)
_STEPS = 2
_RELATIVE_TOLERANCE = 1e-4
_COMPILERS: dict[str, Callable[[Any], Any]] = {
    "in eager mode": lambda step: step,
    "in a graph": tf.function,
    "under XLA": lambda step: tf.function(step, jit_compile=True),
}


class _ProbeBlock(keras.Layer):
    """A block with what wrappers get wrong: weights, noise and moving statistics."""

    def __init__(self, seed: int) -> None:
        super().__init__(name=f"probe_{seed}")
        self.seed = seed
        self.calls = 0
        self.dropout = keras.layers.Dropout(0.4, seed=seed)
        self.norm = keras.layers.BatchNormalization(momentum=0.5)

    def build(self, input_shape: Any) -> None:
        initializer = keras.initializers.RandomNormal(stddev=0.5, seed=self.seed)
        self.kernel = self.add_weight((input_shape[-1],) * 2, initializer, name="kernel")
        self.norm.build(input_shape)

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        self.calls += 1
        hidden = self.norm(tf.tanh(inputs @ self.kernel), training=training)
        return self.dropout(hidden, training=training)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape


@dataclasses.dataclass
class _Record:
    """For each law, what it compares, over several training steps."""

    arrays: dict[str, dict[str, Array]] = dataclasses.field(default_factory=dict)
    calls_in_backward_pass: int = 0


def laws(trial: Trial) -> None:
    spec = trial.spec

    def plain(arguments: Any) -> Any:
        made = spec.definition(**arguments)
        if spec.kind == "function":
            return made
        return lambda inputs, **kwargs: made.compose(inputs, keras.ops, **kwargs)

    for words, compiler in _COMPILERS.items():
        trial.case = f"{_STEPS} training steps on {list(_SHAPE)}, with dropout and batch norm"
        trial.cases += 1
        with trial.circumstance(words):
            expected = _train(trial, plain, compiler)
            actual = _train(trial, lambda arguments: trial.target(**arguments), compiler)
            for quotation, law in spec.declared.laws.items():
                trial.clause = spec.doc.quoted(quotation)
                if law == "recomputes":
                    trial.require(actual.calls_in_backward_pass, "No block runs a second time.")
                for what, wanted in expected.arrays.get(law, {}).items():
                    tolerance = _RELATIVE_TOLERANCE * max(largest(wanted), 1.0)
                    trial.close(what, actual.arrays[law][what], wanted, tolerance)


def _train(trial: Trial, make: Callable[[Any], Any], compiler: Callable[[Any], Any]) -> _Record:
    blocks: list[_ProbeBlock] = []

    def block() -> _ProbeBlock:
        blocks.append(_ProbeBlock(trial.seed + len(blocks)))
        return blocks[-1]

    assert trial.spec.declared.probes is not None
    model, record = make(trial.spec.declared.probes(block)), _Record()
    rng = np.random.default_rng(trial.seed)
    model(tf.zeros(_SHAPE), training=False)
    variables = {
        f"{variable.name} of block {index}": variable
        for index, each in enumerate(blocks)
        for variable in each.variables
    }

    def step(inputs: Any, cotangent: Any) -> Any:
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            outputs = model(inputs, training=True)
            total = tf.reduce_sum(outputs * cotangent)
        sources = {"the inputs": inputs} | {k: v.value for k, v in variables.items() if v.trainable}
        calls = sum(each.calls for each in blocks)
        gradients = gradients_of(tape, total, sources)
        record.calls_in_backward_pass += sum(each.calls for each in blocks) - calls
        return outputs, gradients

    compiled = compiler(step)
    for index in range(1, _STEPS + 1):
        outputs, gradients = compiled(*tf.constant(rng.normal(size=(2, *_SHAPE)), tf.float32))
        found = {
            "same_values": {"the output": outputs},
            "same_gradients": {f"the gradient for {k}": v for k, v in gradients.items()},
            "state_updated_once": {k: v.value for k, v in variables.items() if not v.trainable},
        }
        for law, tensors in found.items():
            record.arrays.setdefault(law, {}).update(
                {f"At step {index}, {k}": to_numpy(v).astype(float) for k, v in tensors.items()}
            )
    return record
