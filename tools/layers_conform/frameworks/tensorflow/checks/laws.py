"""Checks of higher-order specs: probe blocks, wrapped, against the same blocks, plain."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from layers_conform.cases.precision import largest
from layers_conform.frameworks.keras.construction import global_policy
from layers_conform.frameworks.keras.subject import keras_mask, with_keras_mask
from layers_conform.frameworks.tensorflow import probes
from layers_conform.frameworks.tensorflow.environment import mirrored_strategy
from layers_conform.frameworks.tensorflow.retention import around_probes, keeps_no_activations
from layers_conform.frameworks.tensorflow.standing_in import stands_in
from layers_conform.frameworks.tensorflow.tapes import to_numpy
from layers_conform.seam.subject import Tensors
from layers_conform.trial import Trial
from layers_specs import Array

_SHAPE = (3, 4, 6)
_STEPS = 2
_COMPILERS: dict[str, Callable[[Any], Any]] = {
    "in eager mode": lambda step: step,
    "in a graph": tf.function,
    "under XLA": lambda step: tf.function(step, jit_compile=True),
}
_TAPE_OUTSIDE = "with the tape outside a traced call"
_BLOCKS: dict[str, type[probes.Block]] = {
    "masks": probes.MaskedBlock,
    "losses": probes.LossBlock,
    "logits": probes.SoftmaxBlock,
    "bare_logits": probes.BareSoftmaxBlock,
    "closures": probes.ClosureBlock,
    "python_state": probes.PythonStateBlock,
    "sparse_gradients": probes.EmbeddingBlock,
    "weight_updates": probes.UpdatingBlock,
    "unbuilt": probes.LazyBlock,
    "nesting": probes.LazyBlock,
    "replicas": probes.PoolingBlock,
    "any_arguments": probes.ArgumentsBlock,
}
_COMPARISONS = ("same_values", "same_gradients", "state_updated_once")
_APART = {"stands_in": stands_in, "keeps_no_activations": keeps_no_activations}


@dataclasses.dataclass
class _Record:
    """What several training steps gave, under the law that compares it."""

    arrays: dict[str, dict[str, Array]] = dataclasses.field(default_factory=dict)
    sparse: list[str] = dataclasses.field(default_factory=list)
    calls_in_backward_pass: int = 0


def check(trial: Trial) -> None:
    """The basic laws hold in every mode. Each other law is a situation in which they hold too."""
    clauses = {law: trial.spec.doc.quoted(words) for words, law in trial.spec.laws()}
    situations = [law for law in clauses if law not in (*_COMPARISONS, "recomputes", *_APART)]
    runs = [("", words) for words in _COMPILERS]
    if trial.thorough:
        runs += [(law, words) for law in situations for words in list(_COMPILERS)[:2]]
        if "bare_logits" in clauses:  # In eager mode there are none to lose.
            runs.remove(("bare_logits", "in eager mode"))
        runs += [(law, _TAPE_OUTSIDE) for law in ("", "closures") if not law or law in clauses]
    for situation, words in runs:
        trial.case = f"{_STEPS} training steps on {list(_SHAPE)}, with dropout and batch norm"
        trial.clause = clauses.get(situation, trial.spec.doc.formula)
        trial.cases += 1
        with trial.circumstance(f"{words}, with {situation}" if situation else words):
            expected, actual = (
                _Training(trial, situation, wrapped).run(words) for wrapped in (False, True)
            )
            relative = 1e-2 if situation == "mixed_precision" else 1e-4
            for law in (law for law in _COMPARISONS if law in clauses):
                trial.clause = clauses[situation or law]
                found, due = actual.arrays[law], expected.arrays[law]
                trial.require([*found] == [*due], f"It gives {[*found]}, not {[*due]}.")
                for what, wanted in due.items():
                    trial.close(what, found[what], wanted, relative * max(largest(wanted), 1.0))
            if situation == "sparse_gradients":
                trial.require(actual.sparse == expected.sparse, "A sparse gradient became dense.")
            if "recomputes" in clauses and words != _TAPE_OUTSIDE:  # It traces both passes at once.
                trial.clause = clauses["recomputes"]
                trial.require(actual.calls_in_backward_pass, "No block runs a second time.")
    for law, holds in _APART.items():
        if trial.thorough and law in clauses:
            trial.clause = clauses[law]
            holds(trial)


class _Parent(keras.Layer):
    """Calls the model without passing `training` on."""

    def __init__(self, model: Any) -> None:
        super().__init__(name="parent")
        self.model = model

    def build(self, input_shape: Any) -> None:
        """Leaves the model to build when it is called. Keras would trace it to build it."""

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        return self.model(inputs)


class _Training:
    """The target, or the spec's plain composition, around new probe blocks."""

    def __init__(self, trial: Trial, situation: str, wrapped: bool) -> None:
        self._trial, self._situation, self._wrapped = trial, situation, wrapped
        self._blocks: list[Any] = []
        self._record = _Record()
        self._call = self._forward

    def _new_block(self) -> probes.Block:
        kind = _BLOCKS.get(self._situation, probes.Block)
        self._blocks.append(kind(self._trial.seed + len(self._blocks)))
        return self._blocks[-1]

    def _model(self) -> Any:
        if self._situation == "nesting":
            return self._around(lambda: _Parent(self._around(self._new_block)))
        return self._around(self._new_block)

    def _around(self, new_block: Callable[[], Any]) -> Any:
        return around_probes(self._trial, new_block, wrapped=self._wrapped)

    def run(self, mode: str) -> _Record:
        situation, compiler = self._situation, _COMPILERS.get(mode, lambda step: step)
        if mode == _TAPE_OUTSIDE:
            self._call = tf.function(self._forward)
        strategy = mirrored_strategy() if situation == "replicas" else None
        policy = "mixed_float16" if situation == "mixed_precision" else "float32"
        with global_policy(policy), strategy.scope() if strategy else contextlib.nullcontext():
            model = _Parent(self._model()) if situation == "inherited_training" else self._model()
            if situation not in ("unbuilt", "nesting"):
                model(tf.zeros(_SHAPE, self._blocks[0].compute_dtype), training=False)

        def step(*batch: Any) -> Any:
            if strategy is None:
                return self._step(model, *batch)
            results = strategy.run(self._step, (model, *batch))
            return strategy.experimental_local_results(results)[-1]

        compiled, rng = compiler(step), np.random.default_rng(self._trial.seed)
        for index in range(1, _STEPS + 1):
            batch = tf.constant(rng.normal(size=(2, *_SHAPE)), self._blocks[0].compute_dtype)
            values, gradients = compiled(*batch)
            state = {name: variable.value for name, variable in self._variables().items()}
            for law, tensors in zip(_COMPARISONS, (values, gradients, state), strict=True):
                self._record.arrays.setdefault(law, {}).update(
                    {f"At step {index}, {k}": to_numpy(v).astype(float) for k, v in tensors.items()}
                )
        return self._record

    def _variables(self) -> Tensors:
        return {
            f"{variable.name} ({place}) of block {index}": variable
            for index, block in enumerate(self._blocks)
            for place, variable in enumerate(block.variables)
        }

    def _outside(self) -> Tensors:
        return {
            f"the {name} outside block {index}": value
            for index, block in enumerate(self._blocks if self._situation == "closures" else ())
            for name, value in vars(block.outside).items()
        }

    def _step(self, model: Any, inputs: Any, cotangent: Any) -> tuple[Tensors, Tensors]:
        with tf.GradientTape() as outer:
            outer.watch(inputs)
            recording = self._situation == "second_order"
            with contextlib.nullcontext() if recording else outer.stop_recording():
                values, sources, gradients = self._first_order(model, inputs, cotangent)
                penalty = sum(tf.reduce_sum(g**2) for g in gradients.values()) if recording else 0
        found = {f"the gradient for {name}": gradient for name, gradient in gradients.items()}
        if recording:
            second = outer.gradient(penalty, sources, unconnected_gradients="zero")
            found |= {f"the second-order gradient for {name}": g for name, g in second.items()}
        return values, found

    def _first_order(self, model: Any, inputs: Any, cotangent: Any) -> tuple[Tensors, ...]:
        with tf.GradientTape() as tape:
            tape.watch([inputs, *self._outside().values()])
            values = self._call(model, inputs)
            total = sum(
                tf.reduce_sum(value * cotangent if value.shape == cotangent.shape else value)
                for name, value in values.items()
                if value.dtype.is_floating and "unused" not in name
            )
        sources = {name: v.value for name, v in self._variables().items() if v.trainable}
        sources |= {"the inputs": inputs, **self._outside()}
        calls = sum(block.calls for block in self._blocks)
        gradients = tape.gradient(total, sources)
        self._record.calls_in_backward_pass += sum(b.calls for b in self._blocks) - calls
        self._record.sparse = [k for k, g in gradients.items() if isinstance(g, tf.IndexedSlices)]
        return values, sources, {k: g for k, g in gradients.items() if g is not None}

    def _forward(self, model: Any, inputs: Any) -> Tensors:
        situation = self._situation
        if situation == "any_arguments":
            extras = {"pair": (tf.cos(inputs), inputs), "order": tf.constant([2, 0, 0, 1])}
            extras["array"] = np.arange(_SHAPE[-1], dtype=np.float32)
            outputs = dict(model(inputs, extras=extras, absent=None, power=2, training=True))
            extras["array"] += 1  # A caller may fill its buffer again before the backward pass.
            self._trial.require(outputs.pop("none") is None, "An output that was None is not.")
            outputs["ragged"] = outputs["ragged"].flat_values
            outputs["in a dataclass"] = outputs["in a dataclass"].tensor
            outputs["complex"] = tf.abs(outputs["complex"])
            outputs["weight"] = tf.convert_to_tensor(outputs["weight"])
            return {f"the output '{name}'": outputs[name] for name in sorted(outputs)}
        for block in self._blocks if situation == "closures" else ():
            block.computed = tf.reduce_mean(tf.exp(inputs))
        if situation == "masks":
            inputs = with_keras_mask(inputs, tf.sequence_mask([4, 1, 3]))
        if situation == "logits":
            inputs = probes.confident_softmax(inputs)
        if situation == "bare_logits":
            inputs = probes.confident_sigmoid(inputs)
        for block in self._blocks if situation == "python_state" else ():
            block.gain = 2.0
        values = {"the output": model(inputs, training=True)}
        for index, block in enumerate(self._blocks if situation == "python_state" else ()):
            block.gain, values[f"what block {index} stored"] = 3.0, block.kept
        if situation in ("logits", "bare_logits"):
            values["its cross entropy"] = probes.cross_entropy(values["the output"])
        if situation == "sparse_gradients":  # So that the incoming gradient is sparse too.
            values["the output"] = tf.gather(values["the output"], [2, 0, 2])
        if (mask := keras_mask(values["the output"])) is not None:
            values["the output's mask"] = mask
        if (mask := keras_mask(inputs)) is not None:
            values["the mask left on the inputs"] = mask
        losses = [loss for block in self._blocks for loss in block.losses]
        return values | {f"added loss {index}": loss for index, loss in enumerate(losses)}
