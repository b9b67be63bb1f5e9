"""Finds a user's files of one kind, and splits what they hold."""

import hashlib
import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from layers_lib.examples import _output
from layers_lib.examples._program import ExampleError

Array = np.ndarray[Any, Any]

_RESULTS = ("curves.png", "memory.png", "sample.wav", "samples.png")


def find(flag: str, folder: str | Path, suffixes: Collection[str], kind: str) -> list[Path]:
    """Returns the files with these suffixes, in any case and at any depth, each once.

    It leaves out hidden files, and what an example has written.
    """
    root = Path(folder).expanduser()
    if not root.is_dir():
        raise ExampleError(f"--{flag}={folder} is not a folder.")

    def refuse(error: OSError) -> None:
        raise error

    found: dict[Path, Path] = {}
    visited = set()
    for parent, folders, names in os.walk(root, onerror=refuse, followlinks=True):
        visited.add(Path(parent).resolve())
        folders[:] = [
            name
            for name in sorted(folders)
            if not name.startswith((".", "__MACOSX"))
            and Path(parent, name).resolve() not in visited
        ]
        results = _RESULTS if _output.SETTINGS in names else ()
        for path in (Path(parent, name) for name in sorted(names) if name not in results):
            if not path.name.startswith("."):
                found.setdefault(path.resolve(), path)
    if not (wanted := sorted(path for path in found.values() if path.suffix.lower() in suffixes)):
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
