"""Trains a language model on a text file, in the memory that a plain one needs for less.

    python -m layers_lib.examples.long_text --output_dir=DIR --text=FILE

Writes model.keras, vocabulary.json, memory.png, curves.png and metrics.json. Run it again to
resume.
"""

import functools
import lzma
import math
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from absl import flags

import layers_lib as ll
from layers_lib.examples import _output, _peak_memory, _plots, _program, _run, _text, _training
from layers_lib.examples._text import Array, Corpus

TEXT = flags.DEFINE_string("text", None, "Required. The text file to learn from.")
LENGTH = flags.DEFINE_integer("length", 2048, "Tokens in a sequence.", lower_bound=8)
BLOCKS = flags.DEFINE_integer("blocks", 8, "Residual blocks.", lower_bound=1)
VOCABULARY = flags.DEFINE_integer("vocabulary", 8192, "The most tokens to know.", _text.BYTES)
flags.adopt_module_key_flags(_program)

IGNORED = -1
_LONGEST_PLAIN = 4096  # Beyond it the plain model may not fit, and is measured only once.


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


def plain_loss(model: Any, batch: Any) -> Any:
    """The same layers and weights, with every activation kept and all the logits at once."""
    (tokens, labels), layer = batch, model.get_layer
    x = layer("timing")(layer("embedding")(tokens) * (4 * layer("embedding").output_dim ** 0.5))
    for each in layer("stack").blocks:
        x = each(x, training=True)
    logits = layer("head")(layer("norm")(x))
    return tf.reduce_mean(keras.losses.sparse_categorical_crossentropy(labels, logits, True))


def lean_loss(model: Any, batch: Any) -> Any:
    return tf.reduce_mean(model(list(batch), training=True))


def measure(path: Path, tokens: Array, batch_size: int, length: int) -> dict[str, Any]:
    """Returns `(length, loss, MiB)` of a training step of each model, at several lengths."""
    model = keras.models.load_model(path)
    readings: dict[str, list[tuple[int, float, float]]] = {}
    for name, loss in (("plain", plain_loss), ("lean", lean_loss)):
        rows = readings.setdefault(name, [])
        for size in (length // 8, length // 4, length // 2, length):
            if name == "plain" and size > _LONGEST_PLAIN and rows:
                break
            ids = np.resize(tokens, (batch_size, size + 1))
            batch = tf.constant(ids[:, :-1]), tf.constant(ids[:, 1:])
            step = functools.partial(loss, model), model.trainable_weights, batch
            rows.append((size, *_peak_memory.of_a_step(*step)))
    return readings


def each_once(tokens: Array) -> tuple[Array, Array]:
    """Cuts `tokens` into rows. Every token but the first is a label once."""
    length = min(LENGTH.value, math.ceil(len(tokens) / 8))
    padding = (0, -(len(tokens) - 1) % length)
    labels = np.pad(tokens[1:], padding, constant_values=IGNORED)
    return np.pad(tokens[:-1], padding).reshape(-1, length), labels.reshape(-1, length)


def finish(corpus: Corpus, model: Any, _: Any, directory: Path) -> dict[str, Any]:
    _output.write_json(directory / "vocabulary.json", {"words": corpus.words})
    batch_size = _program.BATCH_SIZE.value
    nats = model.predict(each_once(corpus.test), batch_size, verbose=0).sum(dtype=np.float64)
    text = corpus.spell(corpus.test[1:])
    seen = corpus.spell(corpus.train[-(2**20) :])
    xz_bytes = len(lzma.compress(seen + text)) - len(lzma.compress(seen))
    readings = _peak_memory.in_a_new_process(
        measure, directory / _run.MODEL, corpus.test, batch_size, LENGTH.value
    )
    peaks = {name: [(size, mib) for size, _, mib in rows] for name, rows in readings.items()}
    _plots.memory_by_length(directory / "memory.png", peaks)
    pairs = zip(readings["plain"], readings["lean"], strict=False)
    plain_length, plain_mib = peaks["plain"][:2][-1]
    return {
        "test_bits_per_byte": nats / math.log(2) / len(text),
        "test_bytes": len(text),
        "xz_bits_per_byte": 8 * xz_bytes / len(text),
        "length": LENGTH.value,
        "peak_mib": peaks["lean"][-1][1],
        "plain_length": plain_length,
        "plain_peak_mib": plain_mib,
        "largest_difference_in_loss": max(abs(plain[1] - lean[1]) for plain, lean in pairs),
        "length_loss_and_mib": readings,
    }


def main() -> None:
    corpus = _text.tokenize(_text.read(TEXT.value), VOCABULARY.value)
    corpus = Corpus(corpus.words, corpus.train, corpus.validation[: 2**15], corpus.test[: 2**18])
    length = min(LENGTH.value, len(corpus.train) - 1)
    examples = min(
        _program.TRAIN_EXAMPLES.value, max(len(corpus.train) // length, _program.BATCH_SIZE.value)
    )

    def compiled_model() -> Any:
        model = build_model(corpus.vocabulary_size, _program.WIDTH.value, BLOCKS.value)
        model.compile(_training.optimizer(examples, weight_decay=0.1))  # The head adds the loss.
        return model

    def draw_epoch(rng: np.random.Generator) -> Any:
        starts = rng.integers(len(corpus.train) - length, size=(examples, 1))
        rows = corpus.train[starts + np.arange(length + 1)]
        return ((rows[:, :-1], rows[:, 1:]),)

    experiment = _run.Experiment(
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
        flags=[LENGTH, BLOCKS, VOCABULARY],
    )
    _run.carry_out(experiment)


def run() -> None:
    _program.run(main, epochs=6, train_examples=200, batch_size=2, learning_rate=5e-3, width=96)


if __name__ == "__main__":
    run()
