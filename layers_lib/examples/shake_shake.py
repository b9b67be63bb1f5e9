"""Trains a shake-shake network on Fashion-MNIST.

    python -m layers_lib.examples.shake_shake --output_dir=DIR

Writes model.keras, curves.png and metrics.json. Run the same command again to resume.
"""

import math
from pathlib import Path
from typing import Any

import keras
import numpy as np
from absl import flags

import layers_lib as ll
from layers_lib.examples import _fashion_mnist, _output, _program, _training
from layers_lib.examples._fashion_mnist import CLASSES, Array, Split

DATA_DIR = flags.DEFINE_string(
    "data_dir", None, "Holds the four IDX files. By default Debian's copy, else Keras's download."
)
EPOCHS = flags.DEFINE_integer("epochs", 10, "Passes over the training images.", lower_bound=1)
BATCH_SIZE = flags.DEFINE_integer("batch_size", 128, "Images in a step.", lower_bound=1)
LEARNING_RATE = flags.DEFINE_float("learning_rate", 4e-3, "The peak of the schedule.")
WIDTH = flags.DEFINE_integer("width", 48, "Channels in the first block.", lower_bound=1)
TRAIN_EXAMPLES = flags.DEFINE_integer(
    "train_examples", None, "Trains on at most this many images, for a quick run.", lower_bound=1
)
flags.register_validator(LEARNING_RATE, lambda x: 0 < x < math.inf, "must be a positive number")
flags.adopt_module_key_flags(_program)

MODEL, CURVES = "model.keras", "curves.png"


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


def compile_model(model: Any, steps: int, learning_rate: float) -> None:
    warmup = steps // 8
    schedule = keras.optimizers.schedules.CosineDecay(
        0.0, steps - warmup, warmup_target=learning_rate, warmup_steps=warmup
    )
    model.compile(
        keras.optimizers.AdamW(schedule, weight_decay=0.1),
        keras.losses.CategoricalCrossentropy(from_logits=True, label_smoothing=0.1),
        metrics=["accuracy"],
    )


def one_hot(split: Split) -> tuple[Array, Array]:
    return split.images, np.eye(CLASSES, dtype=np.float32)[split.labels]


def augmented(split: Split, rng: np.random.Generator) -> Split:
    """Shuffles the images, and moves each by up to a pixel along both axes."""
    padded = np.pad(split.images, [(0, 0), (1, 1), (1, 1), (0, 0)])
    crops = np.lib.stride_tricks.sliding_window_view(padded[..., 0], (28, 28), axis=(1, 2))
    order = rng.permutation(len(split))
    top, left = rng.integers(3, size=(2, len(split)))
    return Split(crops[order, top, left, ..., None], split.labels[order])


def train_and_test(directory: Path, train: Split, validation: Split, test: Split) -> None:
    keras.utils.set_random_seed(_program.SEED.value)
    model = build_model(WIDTH.value)
    steps = EPOCHS.value * math.ceil(len(train) / BATCH_SIZE.value)
    compile_model(model, steps, LEARNING_RATE.value)
    print(f"Training {model.count_params():,} weights on {len(train):,} images.", flush=True)
    history = _training.train(
        model,
        directory,
        lambda rng: one_hot(augmented(train, rng)),
        validation=one_hot(validation),
        epochs=EPOCHS.value,
        batch_size=BATCH_SIZE.value,
        seed=_program.SEED.value,
    )
    predictions = model.predict(test.images, batch_size=BATCH_SIZE.value, verbose=0).argmax(-1)
    with _output.atomically(directory / MODEL) as path:
        model.save(path)
    _training.plot_curves(directory / CURVES, history)
    metrics = {
        "test_accuracy": float(np.mean(predictions == test.labels)),
        "test_examples": len(test),
        "validation_accuracy": history[-1]["val_accuracy"],
        "training_seconds": sum(epoch["seconds"] for epoch in history),
        "history": history,
    }
    _output.write_json(directory / _output.METRICS, metrics)  # Last: it marks the run as finished.


def main() -> None:
    train, validation, test = _fashion_mnist.load(DATA_DIR.value)
    deciding = (_program.SEED, EPOCHS, BATCH_SIZE, LEARNING_RATE, WIDTH, TRAIN_EXAMPLES)
    settings = {
        "example": "shake_shake",
        "data": _fashion_mnist.checksum(train, validation, test),
        **{f"--{flag.name}": flag.value for flag in deciding},
    }
    with _output.claim(_program.OUTPUT_DIR.value, settings, [MODEL, CURVES]) as directory:
        if all((directory / name).exists() for name in (_output.METRICS, MODEL, CURVES)):
            print("This run has already finished.")
        else:
            train_and_test(directory, train[: TRAIN_EXAMPLES.value], validation, test)
        accuracy = _output.read_json(directory / _output.METRICS)["test_accuracy"]
    print(f"Test accuracy: {accuracy:.4f} on {len(test):,} images. Results are in {directory}.")


if __name__ == "__main__":
    _program.run(main)
