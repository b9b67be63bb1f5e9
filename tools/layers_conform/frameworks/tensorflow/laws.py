"""Training on probe blocks with TensorFlow's tapes, in graphs and on replicas."""

import contextlib
from collections.abc import Callable
from typing import Any, ClassVar

import tensorflow as tf

from layers_conform.frameworks.keras.laws.training import EAGER, INPUTS, Training, named, total_of
from layers_conform.frameworks.tensorflow import probes, retention
from layers_conform.frameworks.tensorflow.environment import mirrored_strategy
from layers_conform.seam.subject import Tensors
from layers_conform.trial import Trial
from layers_specs import Array

_COMPILERS: dict[str, Callable[[Any], Any]] = {
    EAGER: lambda step: step,
    "in a graph": tf.function,
    "under XLA": lambda step: tf.function(step, jit_compile=True),
}
_TAPE_OUTSIDE = "with the tape outside a traced call"


class TapeTraining(Training):
    blocks_for: ClassVar = {
        **Training.blocks_for,
        "bare_logits": probes.BareSoftmaxBlock,
        "closures": probes.ClosureBlock,
        "replicas": probes.PoolingBlock,
        "any_arguments": probes.ArgumentsBlock,
    }
    keeps_no_activations = staticmethod(retention.keeps_no_activations)

    @classmethod
    def runs(cls, trial: Trial, situations: list[str]) -> list[tuple[str, str]]:
        runs = [("", words) for words in _COMPILERS]
        runs += [(law, words) for law in situations for words in list(_COMPILERS)[:2]]
        if "bare_logits" in situations:  # In eager mode there are none to lose.
            runs.remove(("bare_logits", EAGER))
        outside = ["", *(law for law in situations if law == "closures")] if trial.thorough else []
        return runs + [(law, _TAPE_OUTSIDE) for law in outside]

    def prepared(self, way: str) -> Callable[[Any, Any], tuple[Tensors, Tensors]]:
        self._is_traced_alone = way == _TAPE_OUTSIDE
        self._call = tf.function(self.forward) if self._is_traced_alone else self.forward
        strategy = mirrored_strategy() if self.situation == "replicas" else None
        with strategy.scope() if strategy else contextlib.nullcontext():
            model = self.model()

        def step(*batch: Any) -> Any:
            if strategy is None:
                return self._taped(model, *batch)
            results = strategy.run(self._taped, (model, *batch))
            return strategy.experimental_local_results(results)[-1]

        compiled: Callable[..., Any] = _COMPILERS.get(way, lambda step: step)(step)
        return compiled

    def _outside(self) -> Tensors:
        return {
            f"the {name} outside block {index}": value
            for index, block in enumerate(self.blocks if self.situation == "closures" else ())
            for name, value in vars(block.outside).items()
        }

    def _taped(self, model: Any, inputs: Any, cotangent: Any) -> tuple[Tensors, Tensors]:
        with tf.GradientTape() as outer:
            outer.watch(inputs)
            recording = self.situation == "second_order"
            with contextlib.nullcontext() if recording else outer.stop_recording():
                values, sources, gradients = self._first_order(model, inputs, cotangent)
                penalty = sum(tf.reduce_sum(g**2) for g in gradients.values()) if recording else 0
        found = named("the gradient", gradients)
        if recording:
            second = outer.gradient(penalty, sources, unconnected_gradients="zero")
            found |= named("the second-order gradient", second)
        return values, found

    def _first_order(self, model: Any, inputs: Any, cotangent: Any) -> tuple[Tensors, ...]:
        with tf.GradientTape() as tape:
            tape.watch([inputs, *self._outside().values()])
            values = self._call(model, inputs)
            total = total_of(values, cotangent)
        sources = {name: v.value for name, v in self.variables().items() if v.trainable}
        sources |= {INPUTS: inputs, **self._outside()}
        # A call that is traced alone has both passes traced at once.
        with contextlib.nullcontext() if self._is_traced_alone else self.counting_reruns():
            gradients = tape.gradient(total, sources)
        self.record.sparse = [k for k, g in gradients.items() if isinstance(g, tf.IndexedSlices)]
        return values, sources, {k: g for k, g in gradients.items() if g is not None}

    def forward(self, model: Any, inputs: Any) -> Tensors:
        is_bare = self.situation == "bare_logits"
        return super().forward(model, probes.confident_sigmoid(inputs) if is_bare else inputs)

    def on_any_arguments(self, model: Any, inputs: Any, array: Array) -> Tensors:
        outputs = super().on_any_arguments(model, inputs, array)
        array += 1  # A caller may fill its buffer again before the backward pass.
        return outputs | {
            "ragged": outputs["ragged"].flat_values,
            "complex": tf.abs(outputs["complex"]),
        }
