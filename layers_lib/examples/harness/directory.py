"""An example's output directory, which a kill at any moment leaves fit to resume from."""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from layers_lib.examples.harness.program import ExampleError

SETTINGS = "settings.json"


@contextlib.contextmanager
def claimed(path: Path, settings: Mapping[str, Any], results: Sequence[str]) -> Iterator[None]:
    """Holds `path` for the run that `settings` identify, unless it belongs to another.

    Args:
        path: A directory, created if it is missing.
        settings: Everything that decides the result, as JSON values.
        results: The names of the files that the run will write.
    """
    import filelock

    try:
        path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(path / ".lock").acquire(blocking=False)
    except filelock.Timeout as error:
        raise ExampleError(f"Another run is using --output_dir={path}.") from error
    except OSError as error:
        raise ExampleError(f"Cannot use --output_dir={path} as a directory: {error}") from error
    with lock:
        if (path / SETTINGS).exists():
            _check_same_run(path, settings)
        elif taken := [path / name for name in results if (path / name).exists()]:
            raise ExampleError(f"{taken[0]} would be overwritten. Choose another --output_dir.")
        else:
            write_json(path / SETTINGS, settings)
        yield


def _check_same_run(path: Path, settings: Mapping[str, Any]) -> None:
    earlier = read_json(path / SETTINGS)
    changes = [
        f"{name} was {earlier.get(name)} and is now {settings.get(name)}"
        for name in {**settings, **earlier}
        if earlier.get(name) != settings.get(name)
    ]
    if changes:
        raise ExampleError(
            f"{path} holds another run: {'; '.join(changes)}. "
            "Repeat its flags to resume it, or choose another --output_dir."
        )


@contextlib.contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Yields a path to write, with the same suffix, which becomes `path` only once complete."""
    partial = path.with_name(f".partial.{path.name}")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    with atomically(path) as partial:
        partial.write_text(json.dumps(content, indent=2, allow_nan=False) + "\n", encoding="utf-8")


def read_json(path: Path) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(content := json.loads(path.read_bytes()), dict):
            return content
    raise ExampleError(f"{path} is not what an example wrote. Choose another --output_dir.")
