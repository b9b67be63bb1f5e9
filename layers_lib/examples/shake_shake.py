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

import layers_lib as ll
from layers_lib.examples import _fashion_mnist, _program, _run, _training
from layers_lib.examples._fashion_mnist import CLASSES, Array, Split

flags.adopt_module_key_flags(_program)
flags.adopt_module_key_flags(_fashion_mnist)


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
    model = build_model(_program.WIDTH.value)
    model.compile(
        _training.optimizer(examples, weight_decay=0.1),
        keras.losses.CategoricalCrossentropy(from_logits=True, label_smoothing=0.1),
        metrics=["accuracy"],
    )
    return model


def one_hot(split: Split) -> tuple[Array, Array]:
    return split.images, np.eye(CLASSES, dtype=np.float32)[split.labels]


def augmented(split: Split, rng: np.random.Generator) -> Split:
    """Shuffles the images, and moves each by up to a pixel along both axes."""
    padded = np.pad(split.images, [(0, 0), (1, 1), (1, 1), (0, 0)])
    crops = np.lib.stride_tricks.sliding_window_view(padded[..., 0], (28, 28), axis=(1, 2))
    order = rng.permutation(len(split))
    top, left = rng.integers(3, size=(2, len(split)))
    return Split(crops[order, top, left, ..., None], split.labels[order])


def score(test: Split, model: Any, history: _training.History, _: Path) -> dict[str, Any]:
    logits = model.predict(test.images, batch_size=_program.BATCH_SIZE.value, verbose=0)
    return {
        "test_accuracy": float(np.mean(logits.argmax(-1) == test.labels)),
        "test_examples": len(test),
        "validation_accuracy": history[-1]["val_accuracy"],
    }


def main() -> None:
    splits = train, validation, test = _fashion_mnist.load(_fashion_mnist.DATA_DIR.value)
    train = train[: _program.TRAIN_EXAMPLES.value]
    experiment = _run.Experiment(
        "shake_shake",
        data=[array for split in splits for array in (split.images, split.labels)],
        compiled_model=lambda: compiled_model(len(train)),
        draw_epoch=lambda rng: one_hot(augmented(train, rng)),
        validation=one_hot(validation),
        finish=functools.partial(score, test),
        summary="Test accuracy: {test_accuracy:.4f} on {test_examples:,} images.",
    )
    _run.carry_out(experiment)


def run() -> None:
    _program.run(main, epochs=10, batch_size=128, learning_rate=4e-3, width=48)


if __name__ == "__main__":
    run()
