"""Checks that `initial_state` and `step` give what the full pass gives, however it is cut up."""

import functools
import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from layers_conform.cases.case import Case
from layers_conform.cases.drawing import resized
from layers_conform.cases.precision import FLOAT32, FLOAT64, MIXED_BFLOAT16, Policy
from layers_conform.cases.reference import evaluate_derived
from layers_conform.checks.agreement import compare_form, compare_outputs
from layers_conform.errors import Unsuitable
from layers_conform.running.instance import Instance, Observed, Tensors, keras_mask, to_numpy
from layers_conform.trial import Trial

_LENGTH = 12  # A multiple of every small stride.
_UNEVEN = (1, 2, 1, 3, 5)

# Takes some steps' tensors and a state, and returns the outputs, their mask and the next state.
Step = Callable[[Tensors, Any], tuple[Any, Any, Any]]


def decoding(trial: Trial) -> None:
    trial.clause = trial.spec.doc.methods["step"]

    def run(count: int, words: str, body: Callable[["_Decoder"], None], policy: Policy) -> None:
        with trial.circumstance(words):
            trial.for_cases(
                count,
                lambda case: body(_Decoder(trial, case, policy)),
                rules={"training": False},
                where=lambda case: case.ask(trial.spec.declared.causal),
            )

    run(12, "in uneven chunks", _in_chunks, FLOAT32)
    for policy in (FLOAT64, MIXED_BFLOAT16):
        run(2, f"in {policy.name}", _in_chunks, policy)
    run(3, "traced for any batch and length", _traced_once, FLOAT32)
    run(2, "with an empty batch", _empty_batch, FLOAT32)
    run(2, "in a loop under XLA", _in_a_compiled_loop, FLOAT32)
    for policy in (FLOAT32, FLOAT64):
        run(1, f"given part of a stride, in {policy.name}", _off_stride, policy)


class _Decoder:
    """The target, with a case that is `_LENGTH` steps long.

    Attributes:
        stride: How many steps the reference takes for each output.
        timed: The keys of the tensors that have the steps' axis.
    """

    def __init__(self, trial: Trial, case: Case, policy: Policy) -> None:
        axis = case.first_axes[1] if len(case.first_axes) > 2 else None
        if axis is None:
            raise Unsuitable
        self.trial = trial
        self.case = trial.case = case = policy.rounded(resized(case, {axis: _LENGTH}))
        self.expected = evaluate_derived(case)
        self.stride, rest = divmod(_LENGTH, self.expected.outputs[0].shape[1])
        if rest:
            raise Unsuitable
        self.instance = Instance(trial.target, case, policy).build().load()
        self.tensors = self.instance.tensors()
        self.timed = [key for key in self.tensors if case.slots[key].axes[1:2] == (axis,)]
        self.batch_size = len(self.expected.outputs[0])

    def initial_state(self, batch_size: Any) -> Any:
        return self.instance.object.initial_state(batch_size)

    def chunk(self, start: Any, size: int) -> Tensors:
        steps = start + tf.range(size)
        return self.tensors | {k: tf.gather(self.tensors[k], steps, axis=1) for k in self.timed}

    def step(self, tensors: Tensors, state: Any, mask_by_name: bool = False) -> tuple[Any, ...]:
        if mask_by_name and "mask" in tensors and re.search(r"\bmask=", self.trial.clause.text):
            arguments = {**self.case.arguments(tensors), "mask": tensors["mask"]}
        else:
            arguments = self.instance.masked_arguments(tensors)
        x = arguments.pop(next(iter(arguments)))
        given = {name: value for name, value in arguments.items() if value is not None}
        y, after = self.instance.object.step(x, state, **given, **self.instance.call_options())
        return y, keras_mask(y), after

    def decode(self, step: Step, sizes: Sequence[int]) -> tuple[list[Any], list[Any]]:
        """Returns the outputs and masks of chunks of these sizes, repeated up to the length."""
        outputs, masks = [], []
        start, state = 0, self.initial_state(self.batch_size)
        form = _form(state)
        for size in itertools.cycle(sizes):
            if start >= _LENGTH:
                break
            chunk = self.chunk(start, min(size, _LENGTH - start))
            step(chunk, state)  # A search steps from one state twice, so that must not change it.
            y, mask, state = step(chunk, state)
            self.trial.require(_form(state) == form, f"The state {form} becomes {_form(state)}.")
            outputs.append(y)
            masks.append(mask)
            start += size
        return outputs, masks

    def compare(self, outputs: list[Any], masks: list[Any]) -> None:
        y = np.concatenate([to_numpy(output) for output in outputs], axis=1)
        mask = None if any(m is None for m in masks) else np.concatenate(masks, axis=1)
        policy, observed = self.instance.policy, Observed([y], [mask], {}, {})
        compare_form(self.trial, self.case, policy, observed, self.expected)
        compare_outputs(self.trial, self.case, policy, None, [y], self.expected)

    def traced(self, jit_compile: bool) -> Any:
        """Returns `step` as one graph that knows neither the batch size nor the number of steps."""
        chunk = {
            key: tf.TensorSpec(
                [None, None, *t.shape[2:]] if key in self.timed else t.shape, t.dtype
            )
            for key, t in self.tensors.items()
        }
        start = tf.function(self.initial_state).get_concrete_function(tf.TensorSpec([], tf.int32))
        state = tf.nest.map_structure(tf.TensorSpec.from_tensor, start.structured_outputs)
        traced = tf.function(lambda x, state: self.step(x, state), jit_compile=jit_compile)
        step = traced.get_concrete_function(chunk, state)
        after = tf.nest.flatten(step.structured_outputs[2])
        self.trial.require(
            all(a.shape.is_subtype_of(b.shape) for a, b in zip(after, tf.nest.flatten(state))),  # noqa: B905
            f"The state {_form(state)} becomes {_form(after)}, which a loop refuses.",
        )
        return step


def _form(state: Any) -> Any:
    return tf.nest.map_structure(lambda part: f"{part.dtype.name}{part.shape.as_list()}", state)


def _in_chunks(decoder: _Decoder) -> None:
    sizes = [size * decoder.stride for size in _UNEVEN]
    decoder.compare(*decoder.decode(decoder.step, sizes))
    if decoder.case.mask is not None:
        by_name = functools.partial(decoder.step, mask_by_name=True)
        decoder.compare(*decoder.decode(by_name, sizes[1:]))


def _empty_batch(decoder: _Decoder) -> None:
    """A search ends with no sequence left."""
    if len(decoder.tensors) > len(decoder.timed):
        raise Unsuitable
    empty = {key: x[:0] for key, x in decoder.chunk(0, decoder.stride).items()}
    found = list(decoder.step(empty, decoder.initial_state(0))[0].shape)
    due = [0, 1, *decoder.expected.outputs[0].shape[2:]]
    decoder.trial.require(found == due, f"The output has the shape {found}, not {due}.")


def _traced_once(decoder: _Decoder) -> None:
    sizes = [size * decoder.stride for size in _UNEVEN]
    decoder.compare(*decoder.decode(decoder.traced(jit_compile=False), sizes))


def _in_a_compiled_loop(decoder: _Decoder) -> None:
    count, dtype = _LENGTH // decoder.stride, decoder.instance.policy.compute_dtype

    def body(i: Any, state: Any, outputs: Any) -> tuple[Any, Any, Any]:
        y, _, state = decoder.step(decoder.chunk(i * decoder.stride, decoder.stride), state)
        return i + 1, state, outputs.write(i, y)

    @tf.function(jit_compile=True)
    def decode() -> Any:
        start = (0, decoder.initial_state(decoder.batch_size), tf.TensorArray(dtype, count))
        return tf.while_loop(lambda i, *_: i < count, body, start)[2].stack()

    decoder.compare(list(decode()), decoder.expected.masks)


def _off_stride(decoder: _Decoder) -> None:
    """Outputs out of phase would look plausible, so they must be right or refused."""
    if decoder.stride == 1:
        raise Unsuitable
    for jit_compile in (False, True):
        step = decoder.traced(jit_compile)
        try:
            outputs, masks = decoder.decode(step, [decoder.stride + 1, _LENGTH])
        except tf.errors.InvalidArgumentError:
            continue
        # XLA drops assertions, so there the refusal is NaN.
        if not (jit_compile and any(np.isnan(y).any() for y in outputs)):
            decoder.compare(outputs, masks)
    decoder.compare(*decoder.decode(step, [2 * decoder.stride]))
