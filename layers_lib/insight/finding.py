"""Finds where a model's numbers stop being finite."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from layers_lib._backends import backend
from layers_lib._backends.private_keras.attachments import (
    get_logits,
    get_mask,
    set_logits,
    set_mask,
)
from layers_lib._backends.private_keras.models import parts
from layers_lib._core.dtypes import is_float
from layers_lib._core.replicas import alone
from layers_lib._core.tensors import as_tensor
from layers_lib._core.wrapping import method_replaced
from layers_lib.insight.health import Health, tensor_health

_SENTENCES = {
    "input": "The inputs of {name} are not finite",
    "output": "The output of {name} is the first that is not finite",
    "loss": "Every output of {name} is finite, but its loss or the loss's gradient is not",
    "gradient": "Every output is finite, but the gradient stops being finite in {name}",
}


@dataclasses.dataclass(frozen=True)
class Finding:
    """What `find_nonfinite` returns."""

    name: str
    layer: Any
    stage: str
    health: Health

    def __str__(self) -> str:
        nan, infinite, *finite = self.health[:5]
        return (
            f"{_SENTENCES[self.stage].format(name=self.name)}: {nan} NaN and {infinite} infinite, "
            f"of {nan + infinite + sum(finite)} entries."
        )


def find_nonfinite(
    model: Any, x: Any, y: Any = None, sample_weight: Any = None, *, training: bool = True
) -> Any:
    """Names the first layer of a model whose output or gradient stops being finite on a batch.

    It runs one forward and one backward pass eagerly, with no loss scaling, and leaves weights,
    statistics and seeds as they were. Outputs are looked at in the order that they are made, then
    the loss, then gradients from the last layer to the first, then those of the weights. The
    innermost layer is named, at any depth, and so is a bare op of a functional model. What a layer
    computes between its sublayers counts as its own, as does all that it runs in a traced
    function. The inputs' own gradient is taken only if there are no trainable weights.

    Args:
        model: A Keras model or layer.
        x: One batch of its inputs.
        y: The targets of its compiled loss. With none, the gradient is that of the losses that a
            compiled model adds, or else of the sum of its outputs.
        sample_weight: As in `fit`.
        training: Passed to `model`.

    Returns:
        `None` if all is finite, or else a finding, which prints as a sentence. Its `layer` is the
        layer, and `name` that layer's name after those around it, as in `"model/block/dense"`. Its
        `stage` is `"output"` or `"gradient"`; or `"input"` or `"loss"`, with `model` as the layer.
        Its `health` is the `tensor_health` of the tensor, as Python numbers.

    Raises:
        TypeError: If `model` is not a Keras layer.
        ValueError: If `y` is given and `model` has no loss.
        ValueError: If it is called inside a traced function.

    Examples:
        >>> log = keras.layers.Lambda(keras.ops.log, name="log")
        >>> model = keras.Sequential([keras.layers.ReLU(), log, keras.layers.Dense(1)], name="net")
        >>> find_nonfinite(model, np.array([[1.0, -1.0]])).name
        'net/log'
        >>> find_nonfinite(model, np.array([[1.0, 2.0]])) is None
        True
    """
    if not isinstance(model, keras.Layer):
        raise TypeError(f"`model` must be a Keras model or layer. Received: model={model!r}")
    has_loss = getattr(model, "compiled", False)
    if y is not None and not has_loss:
        raise ValueError("`y` needs a loss. Compile `model` with one, or leave `y` out.")
    if backend.gradients.is_tracing():
        raise ValueError(
            "`find_nonfinite` runs `model` eagerly. Call it outside `tf.function`, "
            "`jax.jit` and `torch.compile`."
        )
    x, y, sample_weight = (_as_tensors(each) for each in (x, y, sample_weight))
    if not model.built:
        model(x, training=False)
    watch = _Watch(model)
    watch.inspect("input", watch.root, x)
    weights, targets = model.trainable_weights, []
    # `fit` never takes the inputs' gradient, so it matters only where there is no other.
    watched = [] if weights else _floats(x)

    def run(inputs: Sequence[Any]) -> list[Any]:
        given = dict(zip(map(id, watched), inputs, strict=True))
        batch = keras.tree.map_structure(lambda leaf: given.get(id(leaf), leaf), x)
        outputs = model(batch, training=training)
        if y is not None:
            targets.append(model.compute_loss(batch, y, outputs, sample_weight, training))
        elif has_loss and model.losses:
            targets.extend(model.losses)
        else:
            targets.extend([*_floats(outputs), *model.losses])
        watch.inspect("loss", watch.root, targets)
        return targets

    with alone(), _state_kept(model), watch.tapping():
        gradients = backend.gradients.eager_pullback(run, weights, watched)
        if watch.first is None and targets:
            watch.inspect_weights(dict(zip(map(id, weights), gradients(), strict=True)))
    if watch.first is None:
        return None
    stage, path, tensor = watch.first
    health = Health(*(ops.convert_to_numpy(value).item() for value in tensor_health(tensor)))
    # A wrapper that takes its layer's name adds nothing to it.
    names = (name for name, _ in itertools.groupby(part.name for part in path))
    return Finding("/".join(names), path[-1], stage, health)


Path = tuple[Any, ...]  # A layer, after those that called it.


class _Watch:
    """Sees every value and gradient that passes into or out of a layer, in the order they do.

    Attributes:
        first: The stage, the path and the first tensor that was not finite.
    """

    def __init__(self, model: Any) -> None:
        self.root: Path = (model,)
        self.first: tuple[str, Path, Any] | None = None
        self._running: Path = ()
        self._finished: list[Path] = []
        self._paths: dict[int, Path] = {}

    def inspect(self, stage: str, path: Path, values: Any) -> None:
        for leaf in keras.tree.flatten(values) if self.first is None else ():
            for value in filter(_is_float, backend.gradients.entries_of(leaf)):
                # In NumPy, since a recomputed block must run the same ops twice.
                array = backend.tensors.known_value(value)
                if array is not None and not np.isfinite(array).all():
                    self.first = stage, path, array
                    return

    def inspect_weights(self, gradients: dict[int, Any]) -> None:
        """A weight's gradient goes no further. The innermost layer that holds it is named."""
        for path in sorted(reversed(self._finished), key=len, reverse=True):
            for weight in getattr(path[-1], "trainable_weights", ()):
                self.inspect("gradient", path, gradients.get(id(weight)))

    @contextlib.contextmanager
    def tapping(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for part in parts(self.root[0]):
                stack.enter_context(method_replaced(part, "call", self._tapped(part, part.call)))
            yield

    def _tapped(self, part: Any, call: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(call)
        def tapped(*args: Any, **kwargs: Any) -> Any:
            if backend.gradients.is_tracing():
                return call(*args, **kwargs)
            before = self._running
            # A recomputed layer runs again with nothing around it.
            path = (*before, part) if before else self._paths.get(id(part), self.root)
            self._running = self._paths[id(part)] = path
            try:
                # A value that is bad on the way in was made by the code that calls this layer.
                self.inspect("output", path[:-1] or path, (args, kwargs))
                args, kwargs = self._on_gradient((args, kwargs), "gradient", path)
                outputs = call(*args, **kwargs)
            finally:
                self._running = before
            self._finished.append(path)
            self.inspect("output", path, outputs)
            user = ("gradient", path[:-1]) if path[:-1] else ("loss", path)
            return self._on_gradient(outputs, *user)

        return tapped

    def _on_gradient(self, values: Any, stage: str, path: Path) -> Any:
        """Returns `values` in a form whose gradients are inspected."""
        copies: dict[int, Any] = {}

        report = functools.partial(self.inspect, stage, path)

        def copy(value: Any) -> Any:
            if _is_float(value) and id(value) not in copies:
                copies[id(value)] = backend.gradients.tapped(value, report)
                set_mask(copies[id(value)], get_mask(value))
                set_logits(copies[id(value)], get_logits(value))
            return copies.get(id(value), value)

        return keras.tree.map_structure(copy, values)


@contextlib.contextmanager
def _state_kept(model: Any) -> Iterator[None]:
    """Puts back statistics, seeds, metrics and whatever else a training call assigns."""
    before = [(v, v.numpy()) for v in (*model.variables, *model.metrics_variables)]
    try:
        yield
    finally:
        for variable, value in before:
            variable.assign(value)


def _is_float(value: Any) -> bool:
    """Whether `value` is a dense tensor of floats."""
    return any(part is value and is_float(part) for part in backend.gradients.entries_of(value))


def _floats(values: Any) -> list[Any]:
    return [value for value in keras.tree.flatten(values) if _is_float(value)]


def _as_tensors(values: Any) -> Any:
    """Converts arrays as `fit` does, and a list of numbers as one array."""
    leaves = keras.tree.flatten(values)
    if isinstance(values, list) and all(isinstance(leaf, int | float) for leaf in leaves):
        values = np.asarray(values)

    def convert(value: Any) -> Any:
        if not isinstance(value, np.ndarray):
            return value
        return as_tensor(value.astype(keras.config.floatx()) if value.dtype == float else value)

    return keras.tree.map_structure(convert, values)
