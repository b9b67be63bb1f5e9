"""Training steps of a target around probe blocks, or of the spec's plain composition of them."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

import keras
import numpy as np
from keras import ops

from layers_conform.frameworks.keras.construction import global_policy
from layers_conform.frameworks.keras.laws import probes, retention
from layers_conform.frameworks.keras.subject import keras_mask, with_keras_mask
from layers_conform.seam.subject import Tensors
from layers_conform.trial import Trial
from layers_specs import Array

SHAPE = (3, 4, 6)
STEPS = 2
EAGER = "in eager mode"
COMPARISONS = ("same_values", "same_gradients", "state_updated_once")
INPUTS = "the inputs"


@dataclasses.dataclass
class Record:
    """What several training steps gave, under the law that compares it.

    Attributes:
        reruns: Whether a block's Python ran in a backward pass, or `None` if that cannot be seen.
    """

    arrays: dict[str, dict[str, Array]] = dataclasses.field(default_factory=dict)
    sparse: list[str] = dataclasses.field(default_factory=list)
    reruns: bool | None = None


class _Parent(keras.Layer):
    """Calls the model without passing `training` on."""

    def __init__(self, model: Any) -> None:
        super().__init__(name="parent")
        self.model = model

    def build(self, input_shape: Any) -> None:
        """Leaves the model to build when it is called. Keras would trace it to build it."""

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        return self.model(inputs)


class Training:
    """One situation, on new blocks. A backend with more ways of running has a subclass."""

    blocks_for: ClassVar[Mapping[str, type[probes.Block]]] = {
        "masks": probes.MaskedBlock,
        "losses": probes.LossBlock,
        "logits": probes.SoftmaxBlock,
        "closures": probes.ClosureBlock,
        "python_state": probes.PythonStateBlock,
        "sparse_gradients": probes.EmbeddingBlock,
        "weight_updates": probes.UpdatingBlock,
        "unbuilt": probes.LazyBlock,
        "nesting": probes.LazyBlock,
        "any_arguments": probes.ArgumentsBlock,
    }
    keeps_no_activations = staticmethod(retention.keeps_no_activations)

    def __init__(self, trial: Trial, situation: str, wrapped: bool) -> None:
        self.trial, self.situation, self._wrapped = trial, situation, wrapped
        self.blocks: list[Any] = []
        self.record = Record()

    @classmethod
    def runs(cls, trial: Trial, situations: list[str]) -> list[tuple[str, str]]:
        """Pairs the situations, and the plain one, with the words of the ways to run them."""
        ways = [EAGER, *trial.framework.compilers]
        others = [law for law in situations if law not in ("bare_logits", "replicas")]
        if trial.framework.is_pure and {"unbuilt", "nesting"} & {*situations}:
            trial.add_remark("Unbuilt blocks were first called outside the training step.")
        if "sparse_gradients" in situations:
            trial.add_remark("Only TensorFlow has sparse gradients; their values were compared.")
        if left_out := [law for law in situations if law not in others]:
            trial.add_remark(f"These laws are TensorFlow's own: {', '.join(left_out)}.")
        return [("", way) for way in ways] + [(law, ways[-1]) for law in others]

    def run(self, way: str) -> Record:
        step, rng = self.prepared(way), np.random.default_rng(self.trial.seed)
        for index in range(1, STEPS + 1):
            batch = rng.normal(size=(2, *SHAPE)).astype(self.blocks[0].compute_dtype)
            values, gradients = step(*map(self.trial.framework.tensor, batch))
            state = {name: variable.value for name, variable in self.variables().items()}
            for law, tensors in zip(COMPARISONS, (values, gradients, state), strict=True):
                self.record.arrays.setdefault(law, {}).update(
                    (f"At step {index}, {name}", self.trial.framework.array(tensor).astype(float))
                    for name, tensor in tensors.items()
                )
        return self.record

    def model(self) -> Any:
        def around(new_block: Callable[[], Any]) -> Any:
            return probes.around_probes(self.trial, new_block, wrapped=self._wrapped)

        is_nested = self.situation == "nesting"
        with global_policy("mixed_float16" if self.situation == "mixed_precision" else "float32"):
            model = around(lambda: _Parent(around(self._block)) if is_nested else self._block())
            model = _Parent(model) if self.situation == "inherited_training" else model
            # A pure function cannot make weights.
            if self.trial.framework.is_pure or self.situation not in ("unbuilt", "nesting"):
                model(ops.zeros(SHAPE, self.blocks[0].compute_dtype), training=False)
        return model

    def _block(self) -> probes.Block:
        kind = self.blocks_for.get(self.situation, probes.Block)
        self.blocks.append(kind(self.trial.seed + len(self.blocks)))
        return self.blocks[-1]

    def variables(self) -> Tensors:
        return {
            f"{variable.name} ({place}) of block {index}": variable
            for index, block in enumerate(self.blocks)
            for place, variable in enumerate(block.variables)
        }

    def prepared(self, way: str) -> Callable[[Any, Any], tuple[Tensors, Tensors]]:
        """Returns a function of the inputs and a cotangent, which gives values and gradients."""
        model, framework = self.model(), self.trial.framework
        compiler = framework.compilers.get(way, lambda function: function)
        compiled = compiler(lambda *arguments: self._step(model, *arguments))

        def step(inputs: Any, cotangent: Any) -> tuple[Tensors, Tensors]:
            variables = self.variables() if framework.is_pure else {}
            held = {name: variable.value for name, variable in variables.items()}
            values, gradients, state = compiled(held, inputs, cotangent)
            for name, value in state.items():
                variables[name].assign(value)
            return values, gradients

        return step

    def _step(self, model: Any, held: Tensors, inputs: Any, cotangent: Any) -> tuple[Tensors, ...]:
        framework, variables = self.trial.framework, self.variables()
        is_second_order = self.situation == "second_order"

        def forward(sources: Tensors) -> tuple[Any, Any]:
            with self._holding(held | sources) as state:
                values = self.forward(model, sources[INPUTS])
            return total_of(values, cotangent), (values, state)

        def first_order(sources: Tensors) -> tuple[Any, Any]:
            (values, state), backward = framework.pullback(forward, sources, again=is_second_order)
            with self.counting_reruns():
                gradients = backward(self._stateful_weights())
            penalty = sum(ops.sum(gradient**2) for gradient in gradients.values())
            return penalty, (values, named("the gradient", gradients), state)

        sources = {name: held[name] for name in held if variables[name].trainable} | {
            INPUTS: inputs
        }
        if not is_second_order:
            return tuple(first_order(sources)[1])
        (values, first, state), backward = framework.pullback(first_order, sources)
        second = named("the second-order gradient", backward(self._stateful_weights()))
        return values, first | second, state

    def _stateful_weights(self) -> Tensors:
        variables = {} if self.trial.framework.is_pure else self.variables()
        return {name: variable.value for name, variable in variables.items() if variable.trainable}

    @contextlib.contextmanager
    def _holding(self, values: Tensors) -> Iterator[Tensors]:
        """In a pure function, gives the variables `values`. What it yields gets their new ones."""
        state: Tensors = {}
        if not self.trial.framework.is_pure:
            yield state
            return
        variables = self.variables()
        pairs = [(variable, values[name]) for name, variable in variables.items()]
        with keras.StatelessScope(pairs, collect_losses=True) as scope:
            yield state
        state |= {name: scope.get_current_value(variable) for name, variable in variables.items()}

    @contextlib.contextmanager
    def counting_reruns(self) -> Iterator[None]:
        """Goes around a backward pass. A pure function is traced once, however often it runs."""
        before = sum(block.calls for block in self.blocks)
        yield
        if not self.trial.framework.is_pure:
            has_rerun = sum(block.calls for block in self.blocks) > before
            self.record.reruns = self.record.reruns or has_rerun

    def forward(self, model: Any, inputs: Any) -> Tensors:
        situation = self.situation
        if situation == "any_arguments":
            outputs = self.on_any_arguments(model, inputs, np.arange(SHAPE[-1], dtype=np.float32))
            return {f"the output '{name}'": outputs[name] for name in sorted(outputs)}
        for block in self.blocks if situation == "closures" else ():
            block.computed = ops.mean(ops.exp(inputs))
        if situation == "masks":
            inputs = with_keras_mask(inputs, ops.array(np.arange(4) < [[4], [1], [3]]))
        if situation == "logits":
            inputs = probes.confident_softmax(inputs)
        for block in self.blocks if situation == "python_state" else ():
            block.gain = 2.0
        values = {"the output": model(inputs, training=True)}
        for index, block in enumerate(self.blocks if situation == "python_state" else ()):
            block.gain, values[f"what block {index} stored"] = 3.0, block.kept
        if situation in ("logits", "bare_logits"):
            values["its cross entropy"] = probes.cross_entropy(values["the output"])
        if situation == "sparse_gradients":  # So that the incoming gradient is sparse too.
            values["the output"] = ops.take(values["the output"], [2, 0, 2], axis=0)
        if (mask := keras_mask(values["the output"])) is not None:
            values["the output's mask"] = mask
        if (mask := keras_mask(inputs)) is not None:
            values["the mask left on the inputs"] = mask
        losses = [loss for block in self.blocks for loss in block.losses]
        return values | {f"added loss {index}": loss for index, loss in enumerate(losses)}

    def on_any_arguments(self, model: Any, inputs: Any, array: Array) -> Tensors:
        extras = {
            "pair": (ops.cos(inputs), inputs),
            "order": ops.array([2, 0, 0, 1]),
            "array": array,
        }
        outputs = dict(model(inputs, extras=extras, absent=None, power=2, training=True))
        self.trial.require(outputs.pop("none") is None, "An output that was None is not.")
        outputs["in a dataclass"] = outputs["in a dataclass"].tensor
        outputs["weight"] = ops.convert_to_tensor(outputs["weight"])
        return outputs


def total_of(values: Tensors, cotangent: Any) -> Any:
    return sum(
        ops.sum(value * cotangent if value.shape == cotangent.shape else value)
        for name, value in values.items()
        if keras.backend.is_float_dtype(value.dtype) and "unused" not in name
    )


def named(words: str, gradients: Tensors) -> Tensors:
    return {f"{words} for {name}": gradient for name, gradient in gradients.items()}
