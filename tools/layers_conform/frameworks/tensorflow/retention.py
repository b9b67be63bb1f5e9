"""The law that a wrapper keeps no activations of its blocks for the backward pass."""

import weakref
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from layers_conform.frameworks.tensorflow import hlo, probes
from layers_conform.trial import Trial

_SHAPE = (4096, 4)
_FEWEST_BLOCKS = 8
_LARGEST_SHARE = 0.3  # Recomputing one block of eight at a time needs about 0.2.


def keeps_no_activations(trial: Trial) -> None:
    trial.case = f"a chain of {_FEWEST_BLOCKS} or more wide blocks, on {list(_SHAPE)}"
    trial.cases += 1
    plain, wrapped = _Chain(trial, wrapped=False), _Chain(trial, wrapped=True)
    with trial.circumstance("in eager mode"):
        trial.require(plain.count_held(), "The probes cannot see what a tape holds.")
        held = wrapped.count_held()
        trial.require(not held, f"After the forward pass, {held} activations are still held.")
    with trial.circumstance("under XLA"):
        share = wrapped.compiled_bytes() / plain.compiled_bytes()
        trial.within("It needs too large a share of the plain memory.", share, _LARGEST_SHARE)


class _Chain:
    """The target, or the spec's plain composition, several times in a row."""

    def __init__(self, trial: Trial, *, wrapped: bool) -> None:
        self._trial = trial
        self._blocks: list[Any] = []
        self._activations: list[weakref.ref[Any]] = []
        self._links: list[Callable[..., Any]] = []
        while len(self._blocks) < _FEWEST_BLOCKS:
            self._links.append(around_probes(trial, self._new_block, wrapped=wrapped))
        self._forward(tf.zeros(_SHAPE))

    def _new_block(self) -> Any:
        seed = self._trial.seed + len(self._blocks)
        self._blocks.append(probes.WideBlock(seed, self._note))
        return self._blocks[-1]

    def _note(self, activation: Any) -> None:
        if tf.executing_eagerly():
            self._activations.append(weakref.ref(activation))

    def _forward(self, x: Any) -> Any:
        for link in self._links:
            x = link(x, training=True)
        return tf.reduce_sum(x**2)

    def count_held(self) -> int:
        inputs = tf.ones(_SHAPE)
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            loss = self._forward(inputs)
        held = sum(reference() is not None for reference in self._activations)
        tape.gradient(loss, inputs)
        return held

    def compiled_bytes(self) -> int:
        weights = [weight.value for block in self._blocks for weight in block.trainable_weights]

        def step(inputs: Any) -> Any:
            with tf.GradientTape() as tape:
                loss = self._forward(inputs)
            return loss, tape.gradient(loss, weights)

        return hlo.bytes_on_the_host(step, tf.ones(_SHAPE))


def around_probes(trial: Trial, new_block: Callable[[], Any], *, wrapped: bool) -> Any:
    """Returns the target, or else the spec's plain composition, around new blocks."""
    spec = trial.spec
    assert spec.declared.probes is not None
    arguments = spec.declared.probes(new_block)
    if wrapped:
        return trial.target(**arguments)
    plain = spec.definition(**arguments)
    if spec.kind == "function":
        return plain
    return lambda inputs, **kwargs: plain.compose(inputs, keras.ops, **kwargs)
