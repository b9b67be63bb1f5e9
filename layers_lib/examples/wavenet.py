"""Trains a small WaveNet on speech or a folder of WAV files, and generates audio from it.

    python -m layers_lib.examples.wavenet --output_dir=DIR [--audio=FOLDER]

Writes model.keras, sample.wav, curves.png and metrics.json. Run it again to resume.
"""

import functools
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from absl import flags
from keras import ops

import layers_lib as ll
from layers_lib.examples import _audio, _program, _run, _training
from layers_lib.examples._audio import Array

AUDIO = flags.DEFINE_string("audio", None, "A folder of WAV files. By default, Debian's speech.")
RATE = flags.DEFINE_integer("sample_rate", 8000, "What --audio is resampled to.", 1000, 96_000)
GENERATE = flags.DEFINE_integer("generate", 24_000, "Samples in sample.wav.", lower_bound=1)
flags.adopt_module_key_flags(_program)

LEVELS: dict[str, Any] = {"levels": 2**16, "value_range": (-32768, 32767)}
TAPS, COMPONENTS, DILATIONS = 16, 3, (1, 2, 4, 8, 16, 32, 64, 128)
RECEPTIVE_FIELD = TAPS + sum(DILATIONS)
WINDOW = 1024


def network(layers: dict[str, Any], previous: Any, causal: Callable[[str, Any], Any]) -> Any:
    """Returns each sample's mixture. `causal(name, x)` applies a layer that looks back in time."""
    taps = causal("taps", previous / 32768)
    # Speech spans 60 dB. So the blocks see its shape and its level apart, and predict in ratios.
    level = ops.sqrt(ops.mean(taps**2, -1, keepdims=True) + 1e-9)
    x = layers["embed"](ops.concatenate([taps / level, ops.log(level) / 2 + 2], -1))
    for dilation in DILATIONS:
        value, gate = ops.split(causal(f"dilated_{dilation}", x), 2, -1)
        x = x + layers[f"mix_{dilation}"](ops.tanh(value) * ops.sigmoid(gate))
    outputs = layers["head"](x)
    logits, offsets, log_scales, weights = ops.split(
        outputs, [COMPONENTS * i for i in (1, 2, 3)], -1
    )
    means = ops.sum(weights * taps, -1, keepdims=True) + offsets * level / 8
    return ops.concatenate([logits, means, log_scales + ops.log(level) - 2], -1)


def build_model(width: int) -> Any:
    """Returns a model from `[batch, time, 1]` previous samples to the mixtures of the next."""
    delays = keras.initializers.Constant(np.eye(TAPS)[:, None].tolist())
    parts = [
        ll.Conv(
            TAPS, TAPS, padding="causal", use_bias=False, kernel_initializer=delays, name="taps"
        ),
        keras.layers.Dense(width, name="embed"),
        keras.layers.Dense(3 * COMPONENTS + TAPS, kernel_initializer="zeros", name="head"),
    ]
    for d in DILATIONS:
        parts.append(ll.Conv(2 * width, 2, padding="causal", dilation_rate=d, name=f"dilated_{d}"))
        parts.append(keras.layers.Dense(width, name=f"mix_{d}"))
    layers, previous = {part.name: part for part in parts}, keras.Input((None, 1))
    return keras.Model(previous, network(layers, previous, lambda name, x: layers[name](x)))


def compiled_model() -> Any:
    model = build_model(_program.WIDTH.value)
    model.compile(
        _training.optimizer(_program.TRAIN_EXAMPLES.value, weight_decay=0.01),
        ll.DiscretizedMixLogisticLoss(**LEVELS),
        weighted_metrics=[ll.BitsPerDim(**LEVELS, name="bits_per_sample")],
    )
    return model


def generator(model: Any, count: int, *, cached: bool) -> Callable[[int], Any]:
    """Returns a function from a seed to `count` samples. It is one loop, under XLA."""
    layers = {layer.name: layer for layer in model.layers}

    def from_cache(previous: Any, states: dict[str, Any]) -> tuple[Any, Any]:
        after = {}

        def step(name: str, x: Any) -> Any:
            y, after[name] = layers[name].step(x, states[name])
            return y

        return network(layers, previous, step), after

    def from_scratch(previous: Any, window: Any) -> tuple[Any, Any]:
        window = tf.concat([window[:, 1:], previous], 1)
        return model(window)[:, -1:], window

    @tf.function(jit_compile=True)
    def generate(seed: Any) -> Any:
        state: Any = tf.zeros([1, RECEPTIVE_FIELD, 1])
        if cached:  # Start from the same silence.
            empty = {n: x.initial_state(1) for n, x in layers.items() if isinstance(x, ll.Conv)}
            state = from_cache(state, empty)[1]
        samples, sample = tf.TensorArray(tf.float32, count), tf.zeros([1, 1, 1])
        for index in tf.range(count):
            mixture, state = (from_cache if cached else from_scratch)(sample, state)
            pair = tf.stack([seed, index])
            sample = ll.sample_discretized_mix_logistic(mixture, 1, seed=pair, **LEVELS)
            samples = samples.write(index, sample[0, 0, 0])
        return samples.stack()

    return lambda seed: generate(tf.constant(seed)).numpy()


def samples_per_second(generate: Callable[[int], Any]) -> float:
    generate(0)  # Compiles it.
    start = time.perf_counter()
    return len(generate(0)) / (time.perf_counter() - start)


def windows(samples: Array, starts: Array, size: int, context: int) -> tuple[Array, Array, Array]:
    """Returns the inputs, targets and weights of `size` samples from each start, after context."""
    places = starts[:, None] + np.arange(-context - 1, size)
    inside = (places >= 0) & (places < len(samples))
    values = np.where(inside, samples[np.clip(places, 0, len(samples) - 1)], 0).astype(np.float32)
    is_scored = inside & (places >= starts[:, None])
    return values[:, :-1, None], values[:, 1:, None], is_scored[:, 1:].astype(np.float32)


def each_once(samples: Array) -> tuple[Array, Array, Array]:
    size = min(4 * WINDOW, math.ceil(len(samples) / 8))
    return windows(samples, np.arange(0, len(samples), size), size, RECEPTIVE_FIELD)


def finish(test: Array, model: Any, _: Any, directory: Path) -> dict[str, Any]:
    audio = generator(model, GENERATE.value, cached=True)(_program.SEED.value)
    _audio.write(directory / "sample.wav", audio, RATE.value)
    cached, recomputed = (
        samples_per_second(generator(model, min(GENERATE.value, 4000), cached=cached))
        for cached in (True, False)
    )
    inputs, targets, weights = each_once(test)
    scores = model.evaluate(inputs, targets, 8, 0, weights, return_dict=True)
    return {
        "test_bits_per_sample": scores["bits_per_sample"],
        "test_samples": len(test),
        "flac_bits_per_sample": _audio.flac_bits_per_sample(test, RATE.value),
        "cached_samples_per_second": cached,
        "recomputed_samples_per_second": recomputed,
        "speed_up": cached / recomputed,
    }


def main() -> None:
    train, validation, test = _audio.load(AUDIO.value, RATE.value)
    validation, test = validation[: 2**18], test[: 2**22]  # So that any folder takes as long.

    def draw_epoch(rng: np.random.Generator) -> Any:
        starts = rng.integers(max(len(train) - WINDOW, 1), size=_program.TRAIN_EXAMPLES.value)
        return windows(train, starts, WINDOW - TAPS, TAPS)

    experiment = _run.Experiment(
        "wavenet",
        data=[train, validation, test],
        compiled_model=compiled_model,
        draw_epoch=draw_epoch,
        validation=each_once(validation),
        finish=functools.partial(finish, test),
        summary="Bits per sample on {test_samples:,} test samples: {test_bits_per_sample:.3f}, "
        "against {flac_bits_per_sample:.3f} for FLAC. The cache makes generation {speed_up:.1f} "
        "times as fast.",
        results=["sample.wav"],
        flags=[RATE, GENERATE],
    )
    _run.carry_out(experiment)


def run() -> None:
    _program.run(
        main,
        needs=["soundfile", "scipy"],
        epochs=8,
        train_examples=4000,
        batch_size=8,
        learning_rate=3e-3,
        width=32,
    )


if __name__ == "__main__":
    run()
