"""What a tape holds of a wrapper's blocks, and what XLA allocates for them."""

import weakref
from typing import Any

import tensorflow as tf

from layers_conform.frameworks.keras.laws.retention import LARGEST_SHARE, SHAPE, TOO_MUCH, Chain
from layers_conform.frameworks.tensorflow import hlo
from layers_conform.trial import Trial


def keeps_no_activations(trial: Trial) -> None:
    plain, wrapped = _Watched(trial, wrapped=False), _Watched(trial, wrapped=True)
    with trial.circumstance("in eager mode"):
        trial.require(plain.count_held(), "The probes cannot see what a tape holds.")
        held = wrapped.count_held()
        trial.require(not held, f"After the forward pass, {held} activations are still held.")
    with trial.circumstance("under XLA"):
        trial.within(TOO_MUCH, wrapped.compiled_bytes() / plain.compiled_bytes(), LARGEST_SHARE)


class _Watched(Chain):
    def __init__(self, trial: Trial, *, wrapped: bool) -> None:
        self._activations: list[weakref.ref[Any]] = []
        super().__init__(trial, wrapped=wrapped, on_activation=self._note)

    def _note(self, activation: Any) -> None:
        if tf.executing_eagerly():
            self._activations.append(weakref.ref(activation))

    def count_held(self) -> int:
        inputs = tf.ones(SHAPE)
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            loss = self(inputs)
        held = sum(reference() is not None for reference in self._activations)
        tape.gradient(loss, inputs)
        return held

    def compiled_bytes(self) -> int:
        weights = [weight.value for block in self.blocks for weight in block.trainable_weights]

        def step(inputs: Any) -> Any:
            with tf.GradientTape() as tape:
                loss = self(inputs)
            return loss, tape.gradient(loss, weights)

        return hlo.bytes_on_the_host(step, tf.ones(SHAPE))
