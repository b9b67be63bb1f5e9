"""Trains a shake-shake network on Fashion-MNIST.

    python -m layers_lib.examples.shake_shake --output_dir=DIR

Writes model.keras, curves.png and metrics.json. Run the same command again to resume.
"""

import functools
from pathlib import Path
from typing import Any

import keras
import numpy as np
from absl import flags
from absl.flags import FLAGS

import layers_lib as ll
from layers_lib.examples import harness

Array = np.ndarray[Any, Any]

CLASSES = 10


def define_flags() -> None:
    harness.define_flags(epochs=10, batch_size=128, learning_rate=4e-3)
    flags.DEFINE_integer("width", 48, "Channels in the first block.", 1)
    flags.DEFINE_string(
        "data_dir", None, "Fashion-MNIST's four files. By default Debian's, or Keras's."
    )


def batch_norm() -> Any:
    # At Keras's momentum of 0.99 the moving statistics lag behind so short a schedule.
    return keras.layers.BatchNormalization(momentum=0.9)


def residual_block(x: Any, filters: int, kernel_sizes: list[int], strides: int) -> Any:
    branches = [
        ll.ConvBlock(filters, kernel_sizes=kernel_sizes, strides=strides, norm=batch_norm())(x)
        for _ in range(2)
    ]
    if strides > 1:
        x = ll.Conv(filters, 1)(keras.layers.AveragePooling2D(strides)(x))
    return x + ll.ShakeShake()(branches)


def build_model(width: int) -> Any:
    """Returns a model from `[batch, 28, 28, 1]` pixels, 0 to 255, to the logits of the classes."""
    images = keras.Input((28, 28, 1))
    x = ll.Conv(width, 3, use_bias=False)(keras.layers.Rescaling(1 / 255)(images))
    x = batch_norm()(keras.layers.MaxPooling2D()(x))
    x = residual_block(x, width, kernel_sizes=[3], strides=1)
    x = residual_block(x, 2 * width, kernel_sizes=[3, 3], strides=2)
    logits = keras.layers.Dense(CLASSES)(keras.layers.Flatten()(keras.layers.ReLU()(x)))
    return keras.Model(images, logits, name="shake_shake")


def compiled_model(examples: int) -> Any:
    model = build_model(FLAGS.width)
    model.compile(
        harness.optimizer(examples, weight_decay=0.1),
        keras.losses.CategoricalCrossentropy(from_logits=True, label_smoothing=0.1),
        metrics=["accuracy"],
    )
    return model


def one_hot(images: Array, labels: Array) -> tuple[Array, Array]:
    return images, np.eye(CLASSES, dtype=np.float32)[labels]


def augmented(images: Array, labels: Array, rng: np.random.Generator) -> tuple[Array, Array]:
    """Shuffles the images, and moves each by up to a pixel along both axes."""
    padded = np.pad(images[..., 0], [(0, 0), (1, 1), (1, 1)])
    crops = np.lib.stride_tricks.sliding_window_view(padded, (28, 28), axis=(1, 2))
    order = rng.permutation(len(labels))
    top, left = rng.integers(3, size=(2, len(labels)))
    return crops[order, top, left, ..., None], labels[order]


def score(images: Array, labels: Array, model: Any, history: Any, _: Path) -> dict[str, Any]:
    logits = model.predict(images, batch_size=FLAGS.batch_size, verbose=0)
    return {
        "test_accuracy": float(np.mean(logits.argmax(-1) == labels)),
        "test_examples": len(labels),
        "validation_accuracy": history[-1]["val_accuracy"],
    }


def main() -> None:
    splits = train, validation, test = harness.fashion_mnist(FLAGS.data_dir)
    images, labels = (array[: FLAGS.train_examples] for array in train)
    experiment = harness.Experiment(
        "shake_shake",
        data=[array for split in splits for array in split],
        flags=["width"],
        compiled_model=lambda: compiled_model(len(labels)),
        draw_epoch=lambda rng: one_hot(*augmented(images, labels, rng)),
        validation=one_hot(*validation),
        finish=functools.partial(score, *test),
        summary="Test accuracy: {test_accuracy:.4f} on {test_examples:,} images.",
    )
    harness.carry_out(experiment)


def run() -> None:
    define_flags()
    harness.run(main)


if __name__ == "__main__":
    run()
