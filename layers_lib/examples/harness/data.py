"""The inputs that more than one example reads."""

import gzip
import hashlib
import io
import json
import math
import os
import zlib
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from layers_lib.examples.harness.directory import SETTINGS
from layers_lib.examples.harness.program import ExampleError

Array = np.ndarray[Any, Any]

DEBIAN_FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
_RESULTS = ("curves.png", "memory.png", "sample.wav", "samples.png")


def find_files(flag: str, folder: str | Path, suffixes: Collection[str], kind: str) -> list[Path]:
    """Returns the files with these suffixes at any depth, but for hidden ones and runs' results."""
    if not (root := Path(folder).expanduser()).is_dir():
        raise ExampleError(f"--{flag}={folder} is not a folder.")

    def refuse(error: OSError) -> None:
        raise error

    found, visited = [], {root.resolve()}
    for parent, folders, names in os.walk(root, onerror=refuse, followlinks=True):
        places = {Path(parent, name).resolve(): name for name in sorted(folders, reverse=True)}
        folders[:] = sorted(
            n for p, n in places.items() if p not in visited and not n.startswith((".", "__MACOSX"))
        )
        visited |= {Path(parent, name).resolve() for name in folders}
        results = _RESULTS if SETTINGS in names else ()
        found += [Path(parent, n) for n in names if n not in results and not n.startswith(".")]
    if not (wanted := sorted(path for path in found if path.suffix.lower() in suffixes)):
        raise ExampleError(f"--{flag}={folder} holds no {kind}.")
    print(f"Reading {len(wanted):,} {kind}, and leaving out {len(found) - len(wanted):,} others.")
    return wanted


def split(arrays: Sequence[Array], what: str) -> tuple[list[Array], list[Array], list[Array]]:
    """Returns training, validation and test arrays: 90%, 5% and 5%, the same for any `--seed`.

    Of equal arrays it keeps one, or a copied file could be both learnt and scored.
    """
    items = list({hashlib.sha256(array.tobytes()).digest(): array for array in arrays}.values())
    if len(items) < 3:
        raise ExampleError(
            f"Training, validation and test need 3 different {what}, and there are {len(items)}."
        )
    shuffled = [items[index] for index in np.random.default_rng(0).permutation(len(items))]
    held_out = max(len(items) // 20, 1)
    return shuffled[2 * held_out :], shuffled[held_out : 2 * held_out], shuffled[:held_out]


def read_text(name: str | Path, shortest: int) -> str:
    """Returns the file of `--text`, with `\\n` for lines. It may be UTF-8, UTF-16 or UTF-32."""
    try:
        data = Path(name).expanduser().read_bytes()
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except OSError as error:
        raise ExampleError(f"Cannot read --text={name}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise ExampleError(
            f"--text={name} is not {error.encoding} text, at byte {error.start}. Save it as UTF-8."
        ) from error
    if "\0" in text:
        raise ExampleError(f"--text={name} holds null characters. Save it as UTF-8 text.")
    if len(text) < shortest:
        raise ExampleError(f"--text={name} has {len(text)} characters, and needs {shortest}.")
    return text


def fashion_mnist(data_dir: str | Path | None) -> list[tuple[Array, Array]]:
    """Returns `[count, 28, 28, 1]` images and their labels, for training, validation and test.

    The data are by Xiao, Rasul and Vollgraf, 2017, arXiv:1708.07747; Zalando, MIT licence.
    """
    if data_dir is not None or DEBIAN_FASHION_MNIST.is_dir():
        folder = Path(data_dir or DEBIAN_FASHION_MNIST).expanduser()
        (images, labels), test = (_read_split(folder, prefix) for prefix in ("train", "t10k"))
    else:
        try:
            (images, labels), test = keras.datasets.fashion_mnist.load_data()
        except Exception as error:  # Keras reports a failed download as a bare `Exception`.
            raise ExampleError(
                f"Downloading Fashion-MNIST failed ({error}). Give its four files with --data_dir, "
                "or run `sudo apt-get install dataset-fashion-mnist`."
            ) from error
    cut = len(labels) - math.ceil(len(labels) / 12)  # 5,000 of the 60,000 are for validation.
    splits = (images[:cut], labels[:cut]), (images[cut:], labels[cut:]), test
    return [(images[..., None], labels) for images, labels in splits]


def _read_split(folder: Path, prefix: str) -> tuple[Array, Array]:
    images = _read_idx(folder / f"{prefix}-images-idx3-ubyte", item_shape=(28, 28))
    labels = _read_idx(folder / f"{prefix}-labels-idx1-ubyte", item_shape=())
    if len(images) != len(labels) or len(labels) < 2 or labels.max() > 9:
        raise ExampleError(
            f"The {prefix} files in {folder} must hold two or more images, each with a label below "
            f"10. They hold {len(images)} images and {len(labels)} labels, up to "
            f"{labels.max(initial=0)}."
        )
    return images, labels


def _read_idx(stem: Path, item_shape: tuple[int, ...]) -> Array:
    path = stem if stem.is_file() else stem.with_suffix(".gz")
    try:
        data = path.read_bytes() if path is stem else gzip.decompress(path.read_bytes())
    except (OSError, EOFError, zlib.error) as error:
        raise ExampleError(f"Cannot read {path}, one of Fashion-MNIST's four: {error}") from error
    shape = (int.from_bytes(data[4:8], "big"), *item_shape)
    header = bytes([0, 0, 8, len(shape)]) + np.array(shape, ">u4").tobytes()
    if not data.startswith(header) or len(data) != len(header) + math.prod(shape):
        raise ExampleError(f"{path} is cut short or is not Fashion-MNIST's file of that name.")
    return np.frombuffer(data, np.uint8, offset=len(header)).reshape(shape)
