"""Finds a user's files of one kind, and splits what they hold."""

import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

from layers_lib.examples._program import ExampleError

Item = TypeVar("Item")


def find(flag: str, folder: str | Path, suffixes: Collection[str], kind: str) -> list[Path]:
    """Returns the files with these suffixes, in any case and at any depth, but no hidden ones."""
    root = Path(folder).expanduser()
    if not root.is_dir():
        raise ExampleError(f"--{flag}={folder} is not a folder.")

    def refuse(error: OSError) -> None:
        raise error

    found = []
    for parent, folders, names in os.walk(root, onerror=refuse, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith((".", "__MACOSX"))]
        found += [Path(parent, name) for name in names if not name.startswith(".")]
    if not (found := sorted(path for path in found if path.suffix.lower() in suffixes)):
        raise ExampleError(f"--{flag}={folder} holds no {kind}.")
    return found


def split(items: Sequence[Item], what: str) -> tuple[list[Item], list[Item], list[Item]]:
    """Returns training, validation and test items: 90%, 5% and 5%, the same for any `--seed`."""
    if len(items) < 3:
        raise ExampleError(
            f"Training, validation and test need 3 {what}, and there are {len(items)}."
        )
    shuffled = [items[index] for index in np.random.default_rng(0).permutation(len(items))]
    held_out = max(len(items) // 20, 1)
    return shuffled[2 * held_out :], shuffled[held_out : 2 * held_out], shuffled[:held_out]
