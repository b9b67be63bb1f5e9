"""Reads a folder of images, writes a grid of them, and gives the sizes that a model must beat."""

import io
from pathlib import Path
from typing import Any

import numpy as np

from layers_lib.examples import _files, _output
from layers_lib.examples._program import ExampleError

Array = np.ndarray[Any, Any]

_SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".gif", ".bmp", ".tif", ".tiff", ".webp", ".avif")
_ORIENTATION = 0x0112
_SUFFIXES_OF_NETPBM = (".pbm", ".pgm", ".ppm")


def load(folder: str, size: int) -> list[Array]:
    """Returns three splits of `[count, size, size, channels]` bytes: grey if all are, else RGB."""
    paths = _files.find("images", folder, _SUFFIXES + _SUFFIXES_OF_NETPBM, "images")
    images = np.stack([read(path, size) for path in paths])
    if (images == images[..., :1]).all():
        images = images[..., :1]
    return [np.stack(part) for part in _files.split(list(images), "images")]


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
            image.getexif()[_ORIENTATION] = stored.getexif().get(_ORIENTATION, 1)
            image = ImageOps.exif_transpose(image)
            if image.mode.startswith("I") or image.mode == "F":
                image = _deep_grey_in_bytes(image, stored.format)
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise ExampleError(f"Cannot read {path} as an image ({error}). Remove it.") from error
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
    with _output.atomically(path) as partial:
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
