"""Trains a small WaveNet on speech or a folder of WAV files, and generates audio from it.

    python -m layers_lib.examples.wavenet --output_dir=DIR [--audio=FOLDER]

Writes model.keras, sample.wav, curves.png and metrics.json. Run it again to resume.
"""

import functools
import io
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
from absl import flags
from absl.flags import FLAGS
from keras import ops

import layers_lib as ll
from layers_lib.examples import harness

Array = np.ndarray[Any, Any]

DEBIAN_DIR = Path("/usr/share/asterisk/sounds/en_US_f_Allison")
LEVELS: dict[str, Any] = {"levels": 2**16, "value_range": (-32768, 32767)}
TAPS, COMPONENTS, DILATIONS = 16, 3, (1, 2, 4, 8, 16, 32, 64, 128)
RECEPTIVE_FIELD = TAPS + sum(DILATIONS)
WINDOW, SHORTEST = 1024, 1000


def define_flags() -> None:
    harness.define_flags(epochs=8, train_examples=4000, batch_size=8, learning_rate=3e-3)
    flags.DEFINE_integer("width", 32, "Channels in the first block.", 1)
    flags.DEFINE_string("audio", None, "A folder of WAV files. By default, Debian's speech.")
    flags.DEFINE_integer("sample_rate", 8000, "What --audio is resampled to.", 1000, 96_000)
    flags.DEFINE_integer("generate", 24_000, "Samples in sample.wav.", 1)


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
    model = build_model(FLAGS.width)
    model.compile(
        harness.optimizer(FLAGS.train_examples, weight_decay=0.01),
        ll.DiscretizedMixLogisticLoss(**LEVELS),
        weighted_metrics=[ll.BitsPerDim(**LEVELS, name="bits_per_sample")],
    )
    return model


class Generator(keras.Model):
    """Maps `[seed]` to `count` samples, in one loop that `predict` compiles."""

    def __init__(self, model: Any, count: int, *, cached: bool) -> None:
        super().__init__()
        self.model, self.count, self.cached = model, count, cached
        self.compile(jit_compile=keras.backend.backend() != "torch")  # It would unroll the loop.
        self.built = True

    def from_cache(self, previous: Any, states: dict[str, Any]) -> tuple[Any, Any]:
        layers, after = {layer.name: layer for layer in self.model.layers}, {}

        def step(name: str, x: Any) -> Any:
            y, after[name] = layers[name].step(x, states[name])
            return y

        return network(layers, previous, step), after

    def from_scratch(self, previous: Any, window: Any) -> tuple[Any, Any]:
        window = ops.concatenate([window[:, 1:], previous], 1)
        return self.model(window)[:, -1:], window

    def call(self, seed: Any) -> Any:
        state = ops.zeros([1, RECEPTIVE_FIELD, 1])
        if self.cached:  # Start from the same silence.
            convolutions = [layer for layer in self.model.layers if isinstance(layer, ll.Conv)]
            state = self.from_cache(state, {c.name: c.initial_state(1) for c in convolutions})[1]

        def draw(index: Any, carried: Any) -> Any:
            previous, state, samples = carried
            mixture, state = (self.from_cache if self.cached else self.from_scratch)(
                previous, state
            )
            pair = ops.stack([seed[0], ops.cast(index, "int32")])
            sample = ll.sample_discretized_mix_logistic(mixture, 1, seed=pair, **LEVELS)
            return sample, state, ops.slice_update(samples, [index], sample[0, 0])

        start = ops.zeros([1, 1, 1]), state, ops.zeros([self.count])
        return ops.fori_loop(0, self.count, draw, start)[2]

    def samples(self, seed: int) -> Array:
        return np.asarray(self.predict_on_batch(np.array([seed], np.int32)), np.int16)

    def samples_per_second(self) -> float:
        self.samples(0)  # Compiles it.
        start = time.perf_counter()
        return len(self.samples(0)) / (time.perf_counter() - start)


def load(folder: str | None, rate: int) -> list[Array]:
    """Returns three splits of 16-bit samples. Only a file of over 5% of them is cut up."""
    if folder is None and not DEBIAN_DIR.is_dir():
        raise harness.ExampleError(
            "Give a folder of WAV files with --audio, or run "
            "`sudo apt-get install asterisk-core-sounds-en-wav`."
        )
    paths = harness.find_files(
        "audio", DEBIAN_DIR if folder is None else folder, [".wav"], "WAV files"
    )
    clips = [clip for clip in (read(path, rate) for path in paths) if len(clip)]
    if 0 < (count := sum(map(len, clips))) < SHORTEST:
        raise harness.ExampleError(
            f"--audio={folder} is too short: {count} samples, not {SHORTEST}."
        )
    if clips and max(map(len, clips)) > count / 20:  # Whole files would split unevenly.
        clips = [part for clip in clips for part in _pieces(clip, math.ceil(count / 20))]
    return [np.concatenate(part) for part in harness.split(clips, "WAV files that are not empty")]


def _pieces(clip: Array, longest: int) -> list[Array]:
    return np.array_split(clip, math.ceil(len(clip) / longest))


def read(path: Path, rate: int) -> Array:
    """Returns any WAV file as 16-bit mono at `rate`. One that is so already is unchanged."""
    import soundfile
    from scipy import signal

    try:
        with path.open("rb") as file:  # soundfile cannot open a name that is not Unicode.
            channels, own_rate = soundfile.read(file, always_2d=True)
    except soundfile.SoundFileError as error:
        raise harness.ExampleError(f"Cannot read {path} as audio ({error}). Remove it.") from error
    if not np.isfinite(channels).all():
        raise harness.ExampleError(f"{path} has samples that are not finite. Remove it.")
    samples, common = channels.mean(1), math.gcd(rate, own_rate)
    samples /= max(np.abs(samples).max(initial=0), 1)  # A float file may exceed full scale.
    if len(samples):
        samples = signal.resample_poly(samples, rate // common, own_rate // common)
    return np.clip(np.round(samples * 32768), -32768, 32767).astype(np.int16)


def flac_bits_per_sample(samples: Array, rate: int) -> float:
    """The size of one FLAC stream of all the samples, at the best of its nine levels."""
    import soundfile

    def size(level: int) -> int:
        file = io.BytesIO()
        # The rate only labels the stream, and FLAC has no label for some high ones.
        soundfile.write(
            file, samples, min(rate, 48_000), format="FLAC", compression_level=level / 8
        )
        return len(file.getvalue())

    return 8 * min(map(size, range(9))) / len(samples)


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
    import soundfile

    audio = Generator(model, FLAGS.generate, cached=True).samples(FLAGS.seed)
    with harness.atomically(directory / "sample.wav") as path:
        soundfile.write(path, audio, FLAGS.sample_rate)
    cached, recomputed = (
        Generator(model, min(FLAGS.generate, 4000), cached=cached).samples_per_second()
        for cached in (True, False)
    )
    inputs, targets, weights = each_once(test)
    scores = model.evaluate(inputs, targets, 8, 0, weights, return_dict=True)
    return {
        "test_bits_per_sample": scores["bits_per_sample"],
        "test_samples": len(test),
        "flac_bits_per_sample": flac_bits_per_sample(test, FLAGS.sample_rate),
        "cached_samples_per_second": cached,
        "recomputed_samples_per_second": recomputed,
        "speed_up": cached / recomputed,
    }


def main() -> None:
    train, validation, test = load(FLAGS.audio, FLAGS.sample_rate)
    validation, test = validation[: 2**18], test[: 2**22]  # So that any folder takes as long.

    def draw_epoch(rng: np.random.Generator) -> Any:
        starts = rng.integers(max(len(train) - WINDOW, 1), size=FLAGS.train_examples)
        return windows(train, starts, WINDOW - TAPS, TAPS)

    experiment = harness.Experiment(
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
        flags=["width", "sample_rate", "generate"],
    )
    harness.carry_out(experiment)


def run() -> None:
    define_flags()
    harness.run(main, needs=["soundfile", "scipy"])


if __name__ == "__main__":
    run()
