"""Trains a PixelCNN on Fashion-MNIST or a folder of images, and draws samples from it.

    python -m layers_lib.examples.pixel_cnn --output_dir=DIR [--images=FOLDER]

Writes model.keras, samples.png, curves.png and metrics.json. Run it again to resume.
"""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from absl import flags
from keras import ops

import layers_lib as ll
from layers_lib.examples import _fashion_mnist, _images, _program, _run, _training
from layers_lib.examples._images import Array

IMAGES = flags.DEFINE_string("images", None, "A folder of images. By default, Fashion-MNIST.")
SIZE = flags.DEFINE_integer("size", 32, "The side that --images are cut and scaled to.", 2, 256)
GRID = flags.DEFINE_integer("grid", 6, "Samples along each side of samples.png.", lower_bound=1)
flags.adopt_module_key_flags(_program)
flags.adopt_module_key_flags(_fashion_mnist)

COMPONENTS, BLOCKS = 5, 6


def build_model(width: int, channels: int) -> Any:
    """Returns a model from pixels, 0 to 255, to each one's distribution given the earlier ones."""
    pixels = keras.Input((None, None, channels))
    # The added channels tell black from nearly black, and where in the image a pixel is.
    places = [ops.cumsum(ops.ones_like(pixels[..., :1]), axis) / 16 for axis in (1, 2)]
    x = ops.concatenate([pixels / 127.5 - 1, ops.clip(pixels, 0, 1), *places], -1)
    x = ll.WeightNorm(ll.MaskedConv(width, 7, mask_type="A"))(x)
    for _ in range(BLOCKS):
        branch = ll.WeightNorm(ll.MaskedConv(width, 3))(ops.elu(x))
        x += ll.WeightNorm(ll.Conv(width, 1), init_scale=0.3)(ops.elu(branch))
    head = ll.Conv(ll.mix_logistic_parameter_count(COMPONENTS, channels), 1)
    parameters = ll.WeightNorm(head, init_scale=0.1)(ops.elu(x))
    return keras.Model(pixels, parameters, name="pixel_cnn")


def compiled_model(channels: int, examples: int) -> Any:
    model = build_model(_program.WIDTH.value, channels)
    optimizer = _training.optimizer(examples, weight_decay=0.01)
    model.compile(optimizer, ll.DiscretizedMixLogisticLoss(), metrics=[ll.BitsPerDim()])
    return model


def sample(model: Any, shape: Sequence[int], seed: int) -> Array:
    """Draws `[count, height, width, channels]` images, a pixel at a time."""
    generator = keras.random.SeedGenerator(seed)

    @tf.function(
        input_signature=[tf.TensorSpec([None, None, *shape[2:]]), tf.TensorSpec([], "int32")]
    )
    def draw(rows: Any, column: Any) -> Any:
        parameters = model(rows)[:, -1, column]
        return ll.sample_discretized_mix_logistic(parameters, shape[-1], seed=generator)

    images = np.zeros(shape, np.float32)
    for row, column in np.ndindex(*shape[1:3]):
        images[:, row, column] = draw(images[:, : row + 1], column)
    return images.astype(np.uint8)


def finish(splits: list[Array], model: Any, _: Any, directory: Path) -> dict[str, Any]:
    test = splits[-1]
    samples = sample(model, (GRID.value**2, *test.shape[1:]), _program.SEED.value)
    _images.write_grid(directory / "samples.png", samples, GRID.value)
    scores = model.evaluate(test, test, _program.BATCH_SIZE.value, verbose=0, return_dict=True)
    return {
        "test_bits_per_dim": scores["bits_per_dim"],
        "test_examples": len(test),
        "png_bits_per_dim": _images.png_bits_per_dim(test),
        "context_model_bits_per_dim": _images.context_model_bits_per_dim(*splits),
    }


def main() -> None:
    if IMAGES.value is None:
        splits = [split.images for split in _fashion_mnist.load(_fashion_mnist.DATA_DIR.value)]
    else:
        splits = _images.load(IMAGES.value, SIZE.value)
    train, validation, _ = splits
    examples = len(train[: _program.TRAIN_EXAMPLES.value])
    validation = validation[: max(examples // 10, 100)]

    def draw_epoch(rng: np.random.Generator) -> tuple[Array, Array]:
        images = train[rng.permutation(len(train))[:examples]]
        return images, images

    experiment = _run.Experiment(
        "pixel_cnn",
        data=splits,
        compiled_model=lambda: compiled_model(train.shape[-1], examples),
        draw_epoch=draw_epoch,
        validation=(validation, validation),
        finish=functools.partial(finish, splits),
        summary="Bits per dimension on {test_examples:,} test images: {test_bits_per_dim:.3f}, "
        "against {context_model_bits_per_dim:.3f} by counting and {png_bits_per_dim:.3f} for PNG.",
        results=["samples.png"],
        flags=[GRID],
    )
    _run.carry_out(experiment)


def run() -> None:
    _program.run(
        main,
        needs=["PIL"],
        epochs=6,
        train_examples=16_000,
        batch_size=16,
        learning_rate=5e-3,
        width=32,
    )


if __name__ == "__main__":
    run()
