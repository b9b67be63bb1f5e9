"""Trains a language model on a text file, in the memory that a plain one needs for less.

    python -m layers_lib.examples.long_text --output_dir=DIR --text=FILE

Writes model.keras, vocabulary.json, memory.png, curves.png and metrics.json. Run it again to
resume.
"""

import collections
import dataclasses
import functools
import lzma
import math
import multiprocessing
import os
import re
import time
from collections.abc import Mapping, Sequence
from concurrent import futures
from pathlib import Path
from typing import Any
from unittest import mock

import keras
import numpy as np
from absl import flags
from absl.flags import FLAGS

import layers_lib as ll
from layers_lib.examples import harness

Array = np.ndarray[Any, Any]

BYTES, IGNORED = 256, -1
PIECE = re.compile(r" ?[^\W\d]{1,24}|.", re.DOTALL)
LONGEST_PLAIN = 4096  # Beyond it the plain model may not fit, and is measured only once.


def define_flags() -> None:
    harness.define_flags(epochs=6, train_examples=200, batch_size=2, learning_rate=5e-3)
    flags.DEFINE_integer("width", 96, "Channels in the first block.", 1)
    flags.DEFINE_string("text", None, "Required. The text file to learn from.")
    flags.DEFINE_integer("length", 2048, "Tokens in a sequence.", 8)
    flags.DEFINE_integer("blocks", 8, "Residual blocks.", 1)
    flags.DEFINE_integer("vocabulary", 8192, "The most tokens to know.", BYTES)


def block(width: int, index: int) -> Any:
    """A gated causal convolution. Their dilations double, so they soon see far back."""
    return ll.Residual(
        keras.Sequential(
            [
                ll.Conv(width, 3, padding="causal", dilation_rate=2 ** (index % 10)),
                ll.FeedForward(2 * width, activation="silu", gated=True),
            ]
        ),
        rezero=True,
    )


def build_model(vocabulary_size: int, width: int, blocks: int) -> Any:
    """Returns a model from tokens, and the token after each, to the nats of the latter."""
    tokens, labels = (keras.Input((None,), dtype="int32") for _ in range(2))
    start = keras.initializers.RandomNormal(stddev=width**-0.5)
    embedding = keras.layers.Embedding(vocabulary_size, width, start, name="embedding")
    x = ll.AddTimingSignal(name="timing")(embedding(tokens) * (4 * width**0.5))
    x = ll.RecomputeStack([block(width, index) for index in range(blocks)], name="stack")(x)
    head = ll.CrossEntropyHead(vocabulary_size, use_bias=True, ignore_class=IGNORED, name="head")
    return keras.Model([tokens, labels], head(ll.LayerNorm(name="norm")(x), labels))


def plain_twin(model: Any) -> Any:
    """The same layers and weights, with every activation kept and all the logits at once."""
    tokens, layer = keras.Input((None,), dtype="int32"), model.get_layer
    x = layer("timing")(layer("embedding")(tokens) * (4 * layer("embedding").output_dim ** 0.5))
    for each in layer("stack").blocks:
        x = each(x)
    return keras.Model(tokens, layer("head")(layer("norm")(x)))


@dataclasses.dataclass(frozen=True)
class Corpus:
    """A text's first 90%, next 5% and last 5%, as token ids.

    Attributes:
        words: The tokens after the first 256, which are bytes and spell all that is rarer.
    """

    words: list[str]
    train: Array
    validation: Array
    test: Array

    @property
    def vocabulary_size(self) -> int:
        return BYTES + len(self.words)

    def spell(self, ids: Array) -> bytes:
        return b"".join(bytes([i]) if i < BYTES else self.words[i - BYTES].encode() for i in ids)


def tokenize(text: str, vocabulary_size: int) -> Corpus:
    """The vocabulary comes from the training part alone."""
    cuts = [0, len(text) * 18 // 20, len(text) * 19 // 20, len(text)]
    parts = [PIECE.findall(text[cuts[i] : cuts[i + 1]]) for i in range(3)]
    counts = collections.Counter(piece for piece in parts[0] if len(piece.encode()) > 1)
    words = [word for word, count in counts.most_common(vocabulary_size - BYTES) if count > 1]
    known = {word: [BYTES + index] for index, word in enumerate(words)}
    ids = ([i for piece in part for i in known.get(piece) or piece.encode()] for part in parts)
    return Corpus(words, *(np.array(part, np.int32) for part in ids))


def each_once(tokens: Array) -> tuple[Array, Array]:
    """Cuts `tokens` into rows. Every token but the first is a label once."""
    length = min(FLAGS.length, math.ceil(len(tokens) / 8))
    padding = (0, -(len(tokens) - 1) % length)
    labels = np.pad(tokens[1:], padding, constant_values=IGNORED)
    return np.pad(tokens[:-1], padding).reshape(-1, length), labels.reshape(-1, length)


def loss_and_peak_mib(model: Any, *batch: Any) -> tuple[float, float]:
    """Returns a training step's loss, and how far it raises the resident memory."""
    import psutil

    model.reset_metrics()
    model.train_on_batch(*batch)  # Compiling takes memory too.
    process, readings = psutil.Process(), []
    with futures.ThreadPoolExecutor(1) as pool:
        readings.append(process.memory_info().rss)
        step = pool.submit(model.train_on_batch, *batch)
        while not step.done():
            readings.append(process.memory_info().rss)
            time.sleep(0.001)
    return float(step.result()), (max(readings) - readings[0]) / 2**20


def measure(path: Path, tokens: Array, batch_size: int, length: int) -> dict[str, Any]:
    """Returns `(length, loss, MiB)` of a training step of each model, at several lengths."""
    keras.config.set_image_data_format("channels_last")
    lean = keras.models.load_model(path, compile=False)
    plain = plain_twin(lean)
    lean.compile(keras.optimizers.SGD(0.0))
    plain.compile(keras.optimizers.SGD(0.0), keras.losses.SparseCategoricalCrossentropy(True))
    readings: dict[str, list[Any]] = {"plain": [], "lean": []}
    for size in (length // 8, length // 4, length // 2, length):
        ids = np.resize(tokens, (batch_size, size + 1))
        batch = ids[:, :-1], ids[:, 1:]
        readings["lean"].append((size, *loss_and_peak_mib(lean, batch)))
        if size <= LONGEST_PLAIN or not readings["plain"]:
            readings["plain"].append((size, *loss_and_peak_mib(plain, *batch)))
    return readings


def measure_in_a_new_process(*arguments: Any) -> Any:
    """That process computes on the CPU, and gives freed memory back at once."""
    settings = {"MALLOC_MMAP_THRESHOLD_": "65536", "TF_ENABLE_ONEDNN_OPTS": "0"}
    settings |= {"CUDA_VISIBLE_DEVICES": "-1", "JAX_PLATFORMS": "cpu", "KERAS_TORCH_DEVICE": "cpu"}
    context = multiprocessing.get_context("spawn")
    with mock.patch.dict(os.environ, settings), futures.ProcessPoolExecutor(1, context) as pool:
        try:
            return pool.submit(measure, *arguments).result()
        except futures.BrokenExecutor as error:
            raise harness.ExampleError(
                "Measuring ran out of memory. The model is saved; with more memory, run this again."
            ) from error


def draw_memory(path: Path, peaks: Mapping[str, Sequence[Sequence[float]]]) -> None:
    """Draws a line of `(length, MiB)` points for each model."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5.5, 3.5), layout="constrained")
    axes = figure.add_subplot(xlabel="sequence length", ylabel="peak memory of a step (MiB)")
    for label, points in peaks.items():
        axes.plot(*zip(*points, strict=True), marker="o", label=label)
    axes.set(xlim=0, ylim=0)
    axes.grid(alpha=0.3)
    axes.legend()
    with harness.atomically(path) as partial:
        figure.savefig(partial, dpi=120)


def finish(corpus: Corpus, model: Any, _: Any, directory: Path) -> dict[str, Any]:
    harness.write_json(directory / "vocabulary.json", {"words": corpus.words})
    batch_size = FLAGS.batch_size
    nats = model.predict(each_once(corpus.test), batch_size, verbose=0).sum(dtype=np.float64)
    text = corpus.spell(corpus.test[1:])
    seen = corpus.spell(corpus.train[-(2**20) :])
    xz_bytes = len(lzma.compress(seen + text)) - len(lzma.compress(seen))
    readings = measure_in_a_new_process(
        directory / "model.keras", corpus.test, batch_size, FLAGS.length
    )
    peaks = {name: [(size, mib) for size, _, mib in rows] for name, rows in readings.items()}
    draw_memory(directory / "memory.png", peaks)
    pairs = zip(readings["plain"], readings["lean"], strict=False)
    plain_length, plain_mib = peaks["plain"][:2][-1]
    return {
        "test_bits_per_byte": nats / math.log(2) / len(text),
        "test_bytes": len(text),
        "xz_bits_per_byte": 8 * xz_bytes / len(text),
        "length": FLAGS.length,
        "peak_mib": peaks["lean"][-1][1],
        "plain_length": plain_length,
        "plain_peak_mib": plain_mib,
        "largest_difference_in_loss": max(abs(plain[1] - lean[1]) for plain, lean in pairs),
        "length_loss_and_mib": readings,
    }


def main() -> None:
    if not FLAGS.text:
        raise harness.ExampleError("Give a text file with --text=FILE.")
    corpus = tokenize(harness.read_text(FLAGS.text, shortest=1000), FLAGS.vocabulary)
    corpus = Corpus(corpus.words, corpus.train, corpus.validation[: 2**15], corpus.test[: 2**18])
    length = min(FLAGS.length, len(corpus.train) - 1)
    examples = min(FLAGS.train_examples, max(len(corpus.train) // length, FLAGS.batch_size))

    def compiled_model() -> Any:
        model = build_model(corpus.vocabulary_size, FLAGS.width, FLAGS.blocks)
        model.compile(harness.optimizer(examples, weight_decay=0.1))  # The head adds the loss.
        return model

    def draw_epoch(rng: np.random.Generator) -> Any:
        starts = rng.integers(len(corpus.train) - length, size=(examples, 1))
        rows = corpus.train[starts + np.arange(length + 1)]
        return ((rows[:, :-1], rows[:, 1:]),)

    experiment = harness.Experiment(
        "long_text",
        data=[corpus.train, corpus.validation, corpus.test],
        compiled_model=compiled_model,
        draw_epoch=draw_epoch,
        validation=(each_once(corpus.validation),),
        finish=functools.partial(finish, corpus),
        summary="Bits per byte on {test_bytes:,} test bytes: {test_bits_per_byte:.3f}, against "
        "{xz_bits_per_byte:.3f} for xz. A step on {length:,} tokens a row takes {peak_mib:.0f} "
        "MiB; the plain model takes {plain_peak_mib:.0f} MiB for {plain_length:,}.",
        results=["vocabulary.json", "memory.png"],
        flags=["width", "length", "blocks", "vocabulary"],
    )
    harness.carry_out(experiment)


def run() -> None:
    define_flags()
    harness.run(main, needs=["psutil"])


if __name__ == "__main__":
    run()
