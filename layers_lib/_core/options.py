"""Keras's activation, initializer, regularizer and constraint arguments."""

from collections.abc import Mapping
from typing import Any

import keras

_MODULES = {
    "activation": keras.activations,
    "initializer": keras.initializers,
    "regularizer": keras.regularizers,
    "constraint": keras.constraints,
}


def _module(name: str) -> Any:
    return _MODULES[name.rpartition("_")[2]]


def resolved_option(name: str, value: Any) -> Any:
    """Returns what `value` stands for as the argument `name`, such as `bias_constraint`."""
    spellings = [value, value.lower()] if isinstance(value, str) else [value]
    for spelling in spellings:
        try:
            return _module(name).get(spelling)
        except (TypeError, ValueError) as error:
            cause = error
    raise ValueError(
        f"`{name}` must be a callable, or the name or config of one that Keras knows. "
        f"Received: {name}={value!r}"
    ) from cause


def weight_options(separable: bool, **given: Any) -> dict[str, Any]:
    """Resolves every `WEIGHT_initializer`, `WEIGHT_regularizer` and `WEIGHT_constraint`."""
    for name, value in given.items():
        if value is not None and name.startswith(("depthwise", "pointwise")) and not separable:
            raise ValueError(
                f"`{name}` needs `separable=True`. Or use `kernel_{name.partition('_')[2]}`. "
                f"Received: {name}={value!r}"
            )
    return {name: resolved_option(name, value) for name, value in given.items()}


def serialized_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `options` as a layer's config holds them."""
    return {name: _module(name).serialize(value) for name, value in options.items()}


def weight_keywords(weight: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keywords of `add_weight`. A separable kernel falls back on `kernel`'s."""
    own = weight.removesuffix("_kernel")
    chosen = {}
    for kind in ("initializer", "regularizer", "constraint"):
        value = options[f"{own}_{kind}"]
        chosen[kind] = options[f"kernel_{kind}"] if value is None and own != "bias" else value
    return {**chosen, "initializer": _reseeded(chosen["initializer"])}


def _reseeded(initializer: Any) -> Any:
    """An unseeded initializer repeats its values, which would make a block's kernels equal."""
    if isinstance(initializer, keras.initializers.Initializer):
        config = initializer.get_config()
        if "seed" in config and config["seed"] is None:
            return type(initializer).from_config(config)
    return initializer
