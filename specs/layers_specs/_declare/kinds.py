"""Base classes of the specs that are classes. Their fields are the constructor's arguments."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, dataclass_transform

import numpy as np

Array = np.ndarray[Any, Any]
"""A tensor, as a reference sees it: NumPy's, with floats in float64."""
Shape = tuple[int, ...]
"""The size of each axis."""
Weights = Mapping[str, Array]
"""A layer's weights and state, by the names that it declares."""

_PASSED_ON: Any = object()


@dataclasses.dataclass(frozen=True)
class Weight:
    """One weight of a layer.

    Attributes:
        name: Its name; a sublayer's weight is `"sublayer/name"`.
        shape: Its shape.
        initializer: The name of a Keras initializer, a constant, or a function of the initial
            values of the other weights, by name.
        trainable: Whether it gets a gradient.
        regularizer: The name of its Keras regularizer, if it has one.
        constraint: The name of its Keras constraint, if it has one.
        positive: Whether only positive values make sense, as for a variance.
        per_replica: For state, whether each replica's copy follows its own batches, as Keras's
            batch norm does. Otherwise all copies take the mean of the replicas' updates.
        stacked: Whether its first axis counts kernels, each of which is initialized by itself.
    """

    name: str
    shape: Shape
    initializer: str | float | Callable[[Weights], Array]
    _: dataclasses.KW_ONLY
    trainable: bool = True
    regularizer: str | None = None
    constraint: str | None = None
    positive: bool = False
    per_replica: bool = False
    stacked: bool = False

    def under(self, sublayer: str) -> "Weight":
        """Returns this weight as the parent of `sublayer` names it."""
        return dataclasses.replace(self, name=f"{sublayer}/{self.name}")


@dataclasses.dataclass(frozen=True)
class Result:
    """What `Layer.call` returns when it changes its state or the mask.

    Attributes:
        outputs: The layer's outputs.
        state: The new value of each weight that the call changes.
        mask: The outputs' mask. By default the inputs' mask is passed on.
    """

    outputs: Any
    _: dataclasses.KW_ONLY
    state: Weights = dataclasses.field(default_factory=dict)
    mask: Any = _PASSED_ON


class Probe(Protocol):
    """Runs the layer under test in training, with the same noise every time."""

    def __call__(self, inputs: Any) -> tuple[Any, Any]:
        """Returns the outputs, and the gradient of their sum for `inputs`."""


@functools.lru_cache(maxsize=1024)
def parameter_names(function: Callable[..., Any]) -> tuple[str, ...]:
    """Returns the names that `function` asks for."""
    return tuple(inspect.signature(function).parameters)


def call_by_name(function: Callable[..., Any], offered: Mapping[str, Any]) -> Any:
    """Calls `function` with those of `offered` that it asks for."""
    return with_offer(function, offered)()


def with_offer(function: Callable[..., Any], offered: Mapping[str, Any]) -> Callable[..., Any]:
    """Returns `function` with those of `offered` that it asks for filled in."""
    names = parameter_names(getattr(function, "__func__", function))
    return functools.partial(function, **{name: offered[name] for name in names if name in offered})


@dataclass_transform(eq_default=False)
class _Configured:
    def __init_subclass__(cls) -> None:
        documentation = cls.__doc__
        dataclasses.dataclass(cls, eq=False)
        cls.__doc__ = documentation  # `dataclass` invents one where it is missing.


class Layer(_Configured):
    """The spec of a Keras layer.

    A subclass defines `call`, and whichever of the others apply. `call` and `gradient` take only
    the parameters they need: the tensors under `Call arguments`, `weights` (arrays by name),
    `mask`, `training` and `noise` (`None` at inference).

    - `call(...)` returns the outputs, or a `Result`.
    - `weights(input_shape)` returns each `Weight`, in Keras's order.
    - `gradient(cotangent, ...)` returns `{input or weight name: gradient}`, where that is not
      the derivative of `call`.
    - `draw_noise(rng, input_shape)` samples one call's noise, as arrays by name, and
      `recover_noise(probe, inputs)` reads the same arrays out of an implementation. Either may
      also ask for `weights` and `mask`. The latter raises `NotImplementedError` for a case that
      it cannot read, which is then passed over.
    - `added_loss(outputs, ...)` returns what the layer gives `add_loss`.
    - `compose(inputs, ops, **kwargs)` applies the wrapped blocks plainly, for `laws`. They are
      Keras layers there, and `ops` is `keras.ops`.
    """

    def weights(self, input_shape: Any) -> Sequence[Weight]:
        """Declares the weights for an input of this shape (a list of them for a list)."""
        return []

    def run(self, weights: Weights, *, under: str = "", **arguments: Any) -> Result:
        """Runs `call` on the `weights` named `under` a sublayer, for specs made of specs."""
        prefix = f"{under}/" if under else ""
        own = {k.removeprefix(prefix): v for k, v in weights.items() if k.startswith(prefix)}
        offered = {"weights": own, "mask": None, "training": False, "noise": None, **arguments}
        result = call_by_name(self.call, offered)  # type: ignore[attr-defined]
        if not isinstance(result, Result):
            result = Result(result)
        return Result(
            result.outputs,
            state={prefix + name: value for name, value in result.state.items()},
            mask=offered["mask"] if result.mask is _PASSED_ON else result.mask,
        )

    def __call__(self, inputs: Any, *, training: bool = False, **arguments: Any) -> Any:
        """Behaves as a newly built Keras layer would, so that examples run."""
        several = isinstance(inputs, list | tuple) and isinstance(inputs[0], np.ndarray)
        inputs = [np.asarray(x) for x in inputs] if several else np.asarray(inputs)
        shape = [x.shape for x in inputs] if several else inputs.shape
        rng = np.random.default_rng(0)
        weights = initial_values(self.weights(shape), rng)
        arrays: dict[str, Any] = {
            k: np.asarray(v) if isinstance(v, list) else v for k, v in arguments.items()
        }
        if training and hasattr(self, "draw_noise"):
            draw = with_offer(self.draw_noise, {"weights": weights, "mask": arrays.get("mask")})
            arrays["noise"] = draw(rng, shape)
        return self.run(weights, inputs=inputs, training=training, **arrays).outputs


def initial_values(weights: Sequence[Weight], rng: np.random.Generator) -> Weights:
    values: dict[str, Array] = {}
    for weight in sorted(weights, key=lambda weight: callable(weight.initializer)):
        if callable(start := weight.initializer):
            values[weight.name] = start(values)
        elif isinstance(start, str) and start not in ("ones", "zeros"):
            values[weight.name] = rng.normal(size=weight.shape)
        else:
            constants: dict[str | float, float] = {"ones": 1.0, "zeros": 0.0}
            values[weight.name] = np.full(weight.shape, constants.get(start, start))
    return values


class _Score(_Configured):
    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        """Scores one batch, so that examples run."""
        offered = {
            "y_true": np.asarray(y_true),
            "y_pred": np.asarray(y_pred),
            "sample_weight": None if sample_weight is None else np.asarray(sample_weight),
            "mask": None,
        }
        return call_by_name(self.call, offered)  # type: ignore[attr-defined]


class Loss(_Score):
    """The spec of a Keras loss.

    `call` takes `y_true`, `y_pred` and, if documented, `sample_weight` and `mask` (the Keras mask
    of `y_pred`). It returns the loss after reduction.
    """


class Metric(_Score):
    """The spec of a Keras metric.

    `call` takes what a `Loss` does and returns the result over all the data, however that was
    split into batches along axis 0.
    """
