"""Reads Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017, arXiv:1708.07747; Zalando, MIT licence)."""

import dataclasses
import gzip
import math
import zlib
from pathlib import Path
from typing import Any

import keras
import numpy as np
from absl import flags

from layers_lib.examples._program import ExampleError

DATA_DIR = flags.DEFINE_string(
    "data_dir", None, "Holds the four IDX files. By default Debian's copy, else Keras's download."
)

CLASSES = 10
DEBIAN_DIR = Path("/usr/share/datasets/fashion-mnist")

_SIDE = 28
_VALIDATION_SHARE = 12  # 5,000 of the 60,000 training images.

Array = np.ndarray[Any, Any]


@dataclasses.dataclass(frozen=True)
class Split:
    """Images as `[count, 28, 28, 1]` bytes, and their labels."""

    images: Array
    labels: Array

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: Any) -> "Split":
        return Split(self.images[index], self.labels[index])


def load(data_dir: str | None) -> tuple[Split, Split, Split]:
    """Returns the training, validation and test splits. Validation is the training file's end."""
    if data_dir is not None:
        train, test = _read(Path(data_dir).expanduser())
    elif DEBIAN_DIR.is_dir():
        train, test = _read(DEBIAN_DIR)
    else:
        train, test = _download()
    held_out = math.ceil(len(train) / _VALIDATION_SHARE)
    return train[:-held_out], train[-held_out:], test


def _download() -> tuple[Split, Split]:
    try:
        train, test = keras.datasets.fashion_mnist.load_data()
    except Exception as error:  # Keras reports a failed download as a bare `Exception`.
        raise ExampleError(
            f"Fashion-MNIST is not installed, and downloading it failed ({error}). Run "
            "`sudo apt-get install dataset-fashion-mnist`, or give its four files with --data_dir."
        ) from error
    return Split(train[0][..., None], train[1]), Split(test[0][..., None], test[1])


def _read(directory: Path) -> tuple[Split, Split]:
    return _read_split(directory, "train"), _read_split(directory, "t10k")


def _read_split(directory: Path, prefix: str) -> Split:
    images = _read_idx(directory / f"{prefix}-images-idx3-ubyte", item_shape=(_SIDE, _SIDE))
    labels = _read_idx(directory / f"{prefix}-labels-idx1-ubyte", item_shape=())
    if len(images) != len(labels) or len(labels) < 2 or labels.max() >= CLASSES:
        raise ExampleError(
            f"The {prefix} files in {directory} must hold two or more images, each with a label "
            f"below {CLASSES}. They hold {len(images)} images and {len(labels)} labels, up to "
            f"{labels.max(initial=0)}."
        )
    return Split(images[..., None], labels)


def _read_idx(stem: Path, item_shape: tuple[int, ...]) -> Array:
    """Reads an IDX file of bytes, gzipped or not."""
    path = next((p for p in (stem.with_suffix(".gz"), stem) if p.is_file()), None)
    if path is None:
        raise ExampleError(
            f"There is no {stem}.gz. Give Fashion-MNIST's four files with --data_dir, or leave it "
            "out after `sudo apt-get install dataset-fashion-mnist`."
        )
    try:
        data = path.read_bytes()
        if data.startswith(b"\x1f\x8b"):
            data = gzip.decompress(data)
    except (OSError, EOFError, zlib.error) as error:
        raise ExampleError(f"Cannot read {path}: {error}") from error
    shape = (int.from_bytes(data[4:8], "big"), *item_shape)
    header = bytes([0, 0, 8, len(shape)]) + np.array(shape, ">u4").tobytes()
    if not data.startswith(header) or len(data) != len(header) + math.prod(shape):
        raise ExampleError(f"{path} is cut short or is not Fashion-MNIST's file of that name.")
    return np.frombuffer(data, np.uint8, offset=len(header)).reshape(shape)
