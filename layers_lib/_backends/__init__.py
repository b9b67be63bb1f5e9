"""What Keras does not supply, in one folder for each backend. No other code imports a framework.

Every folder has these files, which the rest of the library reaches as `backend.NAME`:

- `tensors`: reading a value in Python, and checks of data that become NaN when compiled.
- `gradients`: gradients of one's own, and taking a gradient.
- `loops`, `noise`: recurrences and folds, and random numbers from a seed.
- `recomputation`: a replay that the compiler cannot undo.
- `monitoring`: the gradients of `fit`.

Any other file holds replacements for functions that are marked `@specialized`: tuned kernels, sums
over replicas, and what only one framework has. `private_keras/` serves all three.
"""

import functools
import importlib
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])

_SUPPORTED = ("tensorflow", "jax", "torch")


def _selected() -> str:
    try:
        import keras
    except ModuleNotFoundError as error:
        missing = str(error.name).partition(".")[0]
        if missing not in _SUPPORTED:
            raise
        raise ImportError(
            f"Keras's backend, {missing}, is not installed. Run `pip install {missing}`, or "
            f"set KERAS_BACKEND to another of {', '.join(_SUPPORTED)}."
        ) from None
    name = str(keras.backend.backend())
    if name not in _SUPPORTED:
        raise ImportError(
            f"layers_lib runs on Keras's backends {', '.join(_SUPPORTED)}. Set KERAS_BACKEND to "
            f"one of them before importing Keras. Received: {name!r}"
        )
    return name


class _Backend:
    """The selected folder. Its files are imported when first used, since they use the core."""

    name = _selected()

    def __getattr__(self, file: str) -> Any:
        if file.startswith("_"):  # Python and its tools probe for these.
            raise AttributeError(file)
        setattr(self, file, importlib.import_module(f"{__name__}.{self.name}.{file}"))
        return getattr(self, file)


backend = _Backend()


def specialized(file: str) -> Callable[[Function], Function]:
    """Lets the backend replace a function by the one of the same name in its `file`.

    A replacement whose first parameter is `plain` is given the function that it replaces.
    """

    def choose(plain: Function) -> Function:
        has_file = Path(__file__).with_name(backend.name).joinpath(f"{file}.py").exists()
        own = getattr(getattr(backend, file), plain.__name__, None) if has_file else None
        if own is None:
            return plain
        wants_plain = next(iter(inspect.signature(own).parameters), None) == "plain"
        return cast(Function, functools.partial(own, plain) if wants_plain else own)

    return choose
