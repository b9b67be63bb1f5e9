"""A job on the examples' plumbing, with the layers whose state and gradients are delicate.

With `DIE_IN_EPOCH` in its environment, it is killed at the start of that epoch of its own.
"""

import itertools
import os
import signal
from pathlib import Path

import keras
import numpy as np

import layers_lib as ll
from layers_lib.examples import harness

PIXELS = np.random.default_rng(0).integers(256, size=(48, 6, 6, 1)).astype(np.float32)
PIXELS *= np.linspace(0.1, 1, 48)[:, None, None, None]  # So that the replicas' statistics differ.
PIXELS = PIXELS.round()


def compiled_model():
    pixels = keras.Input((6, 6, 1))
    x = ll.WeightNorm(ll.MaskedConv(8, 3, mask_type="A"))(pixels / 255)
    block = keras.Sequential([ll.LayerNorm(), ll.WeightNorm(ll.Conv(8, 1, activation="tanh"))])
    x = ll.LayerNorm()(x + ll.Recompute(block)(x))
    model = keras.Model(pixels, ll.Conv(ll.mix_logistic_parameter_count(2, 1), 1)(x))
    if keras.backend.backend() == "jax":
        model(PIXELS[:16], training=True)
    # Unlike Adam, momentum shows a gradient that is wrongly scaled.
    optimizer = keras.optimizers.SGD(0.02, momentum=0.9)
    model.compile(optimizer, ll.DiscretizedMixLogisticLoss(), metrics=[ll.BitsPerDim()])
    return model


def note_shake_shakes_noise():
    import tensorflow as tf

    if not tf.distribute.has_strategy():
        return
    strategy = tf.distribute.get_strategy()
    layer, branches = ll.ShakeShake(seed=0), [tf.zeros((8, 1)), tf.ones((8, 1))]
    layer.build([(8, 1)] * 2)
    noise = tf.function(lambda: strategy.run(lambda: layer(branches, training=True)))()
    np.save(Path(os.environ["NOISE_FILE"]), strategy.experimental_local_results(noise))


def main():
    epochs = itertools.count(1)

    def draw_epoch(rng):
        if str(next(epochs)) == os.environ.get("DIE_IN_EPOCH"):
            os.kill(os.getpid(), signal.SIGKILL)
        return (PIXELS[rng.permutation(40)],) * 2

    def model():
        if "NOISE_FILE" in os.environ:
            note_shake_shakes_noise()
        return compiled_model()

    def finish(_, history, __):
        return {"bits": history[-1]["val_bits_per_dim"]}

    validation = (PIXELS[40:],) * 2
    harness.carry_out(
        harness.Experiment("tiny", [PIXELS], [], model, draw_epoch, validation, finish, "{bits}.")
    )


def run():
    harness.define_flags(epochs=4, batch_size=16, learning_rate=1.0)
    harness.run(main)


if __name__ == "__main__":
    run()
