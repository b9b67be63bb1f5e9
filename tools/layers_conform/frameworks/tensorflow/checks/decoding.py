"""Checks decoding in graphs, and in a loop under XLA."""

from typing import Any

import numpy as np
import tensorflow as tf

from layers_conform.cases.case import Case
from layers_conform.cases.precision import FLOAT32, FLOAT64
from layers_conform.cases.reference import evaluate
from layers_conform.comparing.decoder import LENGTH, Decoder, for_causal_cases, form_of
from layers_conform.errors import Unsuitable
from layers_conform.trial import Trial


def check(trial: Trial) -> None:
    for_causal_cases(trial, 3, "traced for any batch and length", _traced_once)
    for_causal_cases(trial, 2, "in a loop under XLA", _in_a_compiled_loop)
    for policy in (FLOAT32, FLOAT64):
        words = f"given part of a stride, in {policy.name}"
        for_causal_cases(trial, 1, words, _off_stride, policy, where=_has_a_stride)


def _has_a_stride(case: Case) -> bool:
    return bool(evaluate(case).outputs[0].shape[1] < next(iter(case.inputs.values())).shape[1])


def _traced(decoder: Decoder, jit_compile: bool) -> Any:
    """Returns `step` as one graph that knows neither the batch size nor the number of steps."""
    chunk = {
        key: tf.TensorSpec([None, None, *t.shape[2:]] if key in decoder.timed else t.shape, t.dtype)
        for key, t in decoder.subject.tensors().items()
    }
    start = tf.function(decoder.initial_state).get_concrete_function(tf.TensorSpec([], tf.int32))
    state = tf.nest.map_structure(tf.TensorSpec.from_tensor, start.structured_outputs)
    traced = tf.function(lambda x, state: decoder.step(x, state), jit_compile=jit_compile)
    step = traced.get_concrete_function(chunk, state)
    after = tf.nest.flatten(step.structured_outputs[2])
    decoder.trial.require(
        all(a.shape.is_subtype_of(b.shape) for a, b in zip(after, tf.nest.flatten(state))),  # noqa: B905
        f"The state {form_of(state)} becomes {form_of(after)}, which a loop refuses.",
    )
    return step


def _traced_once(decoder: Decoder) -> None:
    sizes = decoder.uneven
    decoder.compare(*decoder.decode(_traced(decoder, jit_compile=False), sizes))


def _in_a_compiled_loop(decoder: Decoder) -> None:
    count, dtype = LENGTH // decoder.stride, decoder.subject.policy.compute_dtype
    tensors = decoder.subject.tensors()

    def body(i: Any, state: Any, outputs: Any) -> tuple[Any, Any, Any]:
        steps = i * decoder.stride + tf.range(decoder.stride)
        chunk = tensors | {key: tf.gather(tensors[key], steps, axis=1) for key in decoder.timed}
        y, _, state = decoder.step(chunk, state)
        return i + 1, state, outputs.write(i, y)

    @tf.function(jit_compile=True)
    def decode() -> Any:
        start = (0, decoder.initial_state(decoder.batch_size), tf.TensorArray(dtype, count))
        return tf.while_loop(lambda i, *_: i < count, body, start)[2].stack()

    decoder.compare(list(decode()), decoder.expected.masks)


def _off_stride(decoder: Decoder) -> None:
    """Outputs out of phase would look plausible, so they must be right or refused."""
    if decoder.stride == 1:
        raise Unsuitable
    for jit_compile in (False, True):
        step = _traced(decoder, jit_compile)
        try:
            outputs, masks = decoder.decode(step, [decoder.stride + 1, LENGTH])
        except tf.errors.InvalidArgumentError:
            continue
        # XLA drops assertions, so there the refusal is NaN.
        if not (jit_compile and any(np.isnan(y).any() for y in outputs)):
            decoder.compare(outputs, masks)
    decoder.compare(*decoder.decode(step, [2 * decoder.stride]))
