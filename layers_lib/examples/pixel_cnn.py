"""Trains a PixelCNN on Fashion-MNIST or a folder of images, and draws samples from it.

    python -m layers_lib.examples.pixel_cnn --output_dir=DIR [--images=FOLDER]

Writes model.keras, samples.png, curves.png and metrics.json. Run it again to resume.
"""

import functools
import io
from collections.abc import Sequence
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

COMPONENTS, BLOCKS = 5, 6
KINDS = "png jpg jpeg jfif gif bmp tif tiff webp avif pbm pgm ppm"
ORIENTATION = 0x0112


def define_flags() -> None:
    harness.define_flags(epochs=6, train_examples=16_000, batch_size=16, learning_rate=5e-3)
    flags.DEFINE_integer("width", 32, "Channels in the first block.", 1)
    flags.DEFINE_string("images", None, "A folder of images. By default, Fashion-MNIST.")
    flags.DEFINE_string(
        "data_dir", None, "Fashion-MNIST's four files. By default Debian's, or Keras's."
    )
    flags.DEFINE_integer("size", 32, "The side that --images are cut and scaled to.", 2, 256)
    flags.DEFINE_integer("grid", 6, "Samples along each side of samples.png.", 1)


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


def compiled_model(train: Array, examples: int) -> Any:
    model = build_model(FLAGS.width, train.shape[-1])
    if keras.backend.backend() == "jax":  # There, `fit` cannot initialize `WeightNorm` from data.
        model(train[: FLAGS.batch_size], training=True)
    optimizer = harness.optimizer(examples, weight_decay=0.01)
    model.compile(optimizer, ll.DiscretizedMixLogisticLoss(), metrics=[ll.BitsPerDim()])
    return model


def sample(model: Any, shape: Sequence[int], seed: int) -> Array:
    """Draws `[count, height, width, channels]` images, a pixel at a time."""
    generator, images = keras.random.SeedGenerator(seed), np.zeros(shape, np.float32)
    for row, column in np.ndindex(*shape[1:3]):
        parameters = model.predict_on_batch(images[:, : row + 1])[:, row, column]
        drawn = ll.sample_discretized_mix_logistic(parameters, shape[-1], seed=generator)
        images[:, row, column] = ops.convert_to_numpy(drawn)
    return images.astype(np.uint8)


def load(folder: str, size: int) -> list[Array]:
    """Returns three splits of `[count, size, size, channels]` bytes: grey if all are, else RGB."""
    paths = harness.find_files("images", folder, [f".{kind}" for kind in KINDS.split()], "images")
    images = np.stack([read(path, size) for path in paths])
    if (images == images[..., :1]).all():
        images = images[..., :1]
    return [np.stack(part) for part in harness.split(list(images), "images")]


def read(path: Path, size: int) -> Array:
    """Returns the middle square of an image as it is shown: upright, on white, in RGB."""
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as stored:
            stored.draft(None, (4 * size, 4 * size))  # A large JPEG decodes far faster.
            is_deep_colour = stored.format == "PNG" and stored.tile[0][3] == "RGB;16B"
            stored.load()
            image = stored.copy()
            # Pillow writes the other tags back after turning, and fails on a mistyped one.
            image.info = {k: v for k, v in stored.info.items() if k == "transparency"}
            if is_deep_colour and image.info:  # Pillow cuts the pixels to 8 bits, but not this.
                image.info["transparency"] = tuple(v >> 8 for v in image.info["transparency"])
            image.getexif()[ORIENTATION] = stored.getexif().get(ORIENTATION, 1)
            image = ImageOps.exif_transpose(image)
            if image.mode.startswith("I") or image.mode == "F":
                image = _deep_grey_in_bytes(image, stored.format)
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise harness.ExampleError(
            f"Cannot read {path} as an image ({error}). Remove it."
        ) from error
    return np.asarray(ImageOps.fit(image, (size, size), Image.Resampling.LANCZOS))


def _deep_grey_in_bytes(image: Any, file_format: str | None) -> Any:
    """Scales the values, which Pillow would clip. It has stretched a PGM's to 16 bits."""
    pixels = np.asarray(image)
    top = 1 if pixels.dtype.kind == "f" else 65535
    if file_format == "TIFF" and pixels.dtype == np.int32 and 0 < pixels.max() < 256:
        raise ValueError("its 32-bit values could be of 8 bits or of 16")
    if not ((pixels >= 0) & (pixels <= top)).all():
        raise ValueError(f"its values are not all from 0 to {top}")
    alpha = 255 * (pixels != image.info.get("transparency", -1))
    return _picture(np.stack([np.round(pixels * (255 / top)), alpha], -1).astype(np.uint8))


def _picture(pixels: Array) -> Any:
    from PIL import Image

    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)


def write_grid(path: Path, images: Array, columns: int) -> None:
    framed = np.pad(images, [(0, 0), (1, 1), (1, 1), (0, 0)], constant_values=255)
    grid = np.vstack([np.hstack(list(row)) for row in np.split(framed, len(images) // columns)])
    with harness.atomically(path) as partial:
        _picture(grid.repeat(3, axis=0).repeat(3, axis=1)).save(partial)


def png_bits_per_dim(images: Array) -> float:
    """The size of one optimized PNG of all the images, so that headers cost next to nothing."""
    file = io.BytesIO()
    _picture(np.concatenate(list(images))).save(file, "PNG", optimize=True)
    return 8 * file.tell() / images.size


def context_model_bits_per_dim(train: Array, validation: Array, test: Array) -> float:
    """Predicts a value by counting those that followed its left and upper neighbours.

    Rare contexts lean on coarser ones, by a strength that is chosen on the validation images.
    """
    shifts = (8, 5, 3, 2, 1, 0)  # The bits dropped from each neighbour. At 8 there is no context.
    counts = [np.zeros((256 >> shift) ** 2 * 256, np.int64) for shift in shifts]
    for part in np.array_split(train, train.size // 2**23 + 1):
        for table, shift in zip(counts, shifts, strict=True):
            table += np.bincount(_events(part, shift), minlength=len(table))

    def bits(images: Array, strengths: Array) -> Array:
        probability = np.full((len(strengths), images.size), 1 / 256, np.float32)
        for table, shift in zip(counts, shifts, strict=True):
            events, totals = _events(images, shift), table.reshape(-1, 256).sum(1)
            for row, strength in zip(probability, strengths, strict=True):
                row[:] = (table[events] + strength * row) / (totals[events >> 8] + strength)
        return np.asarray(-np.log2(probability).mean(1, dtype=np.float64))

    strengths = 4.0 ** np.arange(1, 8)
    return float(bits(test, strengths[[bits(validation, strengths).argmin()]])[0])


def _events(images: Array, shift: int) -> Array:
    """Numbers each value together with its two neighbours, which are 0 outside the image."""
    padded = np.pad(images, [(0, 0), (1, 0), (1, 0), (0, 0)]).astype(np.int32) >> shift
    left, above = padded[:, 1:, :-1], padded[:, :-1, 1:]
    return np.ravel((left * (256 >> shift) + above) * 256 + images)


def finish(splits: list[Array], model: Any, _: Any, directory: Path) -> dict[str, Any]:
    test = splits[-1]
    samples = sample(model, (FLAGS.grid**2, *test.shape[1:]), FLAGS.seed)
    write_grid(directory / "samples.png", samples, FLAGS.grid)
    scores = model.evaluate(test, test, FLAGS.batch_size, verbose=0, return_dict=True)
    return {
        "test_bits_per_dim": scores["bits_per_dim"],
        "test_examples": len(test),
        "png_bits_per_dim": png_bits_per_dim(test),
        "context_model_bits_per_dim": context_model_bits_per_dim(*splits),
    }


def main() -> None:
    if FLAGS.images is None:
        splits = [images for images, _ in harness.fashion_mnist(FLAGS.data_dir)]
    else:
        splits = load(FLAGS.images, FLAGS.size)
    train, validation, _ = splits
    examples = len(train[: FLAGS.train_examples])
    validation = validation[: max(examples // 10, 100)]

    def draw_epoch(rng: np.random.Generator) -> tuple[Array, Array]:
        images = train[rng.permutation(len(train))[:examples]]
        return images, images

    experiment = harness.Experiment(
        "pixel_cnn",
        data=splits,
        compiled_model=lambda: compiled_model(train, examples),
        draw_epoch=draw_epoch,
        validation=(validation, validation),
        finish=functools.partial(finish, splits),
        summary="Bits per dimension on {test_examples:,} test images: {test_bits_per_dim:.3f}, "
        "against {context_model_bits_per_dim:.3f} by counting and {png_bits_per_dim:.3f} for PNG.",
        results=["samples.png"],
        flags=["width", "grid"],
    )
    harness.carry_out(experiment)


def run() -> None:
    define_flags()
    harness.run(main, needs=["PIL"])


if __name__ == "__main__":
    run()
