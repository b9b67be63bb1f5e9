"""Calls of `Conv` and `ConvBlock` that come close to a refusal, with what each must give."""

from collections.abc import Callable
from typing import Any

import numpy as np

from layers_specs import Array, Kit

Trigger = Callable[..., None]
# Takes the kit, and gives keywords for the layer.
Options = Callable[[Kit], dict[str, Any]]

FIRST = {"data_format": "channels_first"}
_MASK = np.arange(6) < np.array([[6], [3]])


def _normal(*shape: int) -> Array:
    return np.random.default_rng(0).normal(size=shape).astype("float32")


def _require_same(kit: Kit, found: Any, due: Any, where: Any = ...) -> None:
    found, due = map(kit.ops.convert_to_numpy, (found, due))
    np.testing.assert_allclose(found[where], due[where], 1e-4, 1e-5)


def alike_in_both_layouts(last: Options, first: Options, *, masked: bool = True) -> Trigger:
    """What is given as an option counts its axes in the layer's layout, in a copy too."""

    def trigger(target: Any, kit: Kit) -> None:
        x, mask = _normal(2, 6, 2), _MASK if masked else None
        usual, moved = target(3, **last(kit)), target(3, **first(kit), **FIRST)
        usual.build(x.shape)
        rng = np.random.default_rng(0)
        usual.set_weights([rng.uniform(0.2, 1, each.shape) for each in usual.get_weights()])
        due = usual(x, mask=mask)
        for layer in (moved, type(moved).from_config(moved.get_config())):
            layer.build(x.mT.shape)
            layer.set_weights(usual.get_weights())
            found = kit.ops.swapaxes(layer(x.mT.copy(), mask=mask), 1, 2)
            _require_same(kit, found, due, _MASK if masked else ...)

    return trigger


def decodes_from_a_step_shape(options: Options, *, first: bool, built: bool) -> Trigger:
    """The layer knows no sizes but the channels, or is not built at all."""

    def moved(shape: tuple[int | None, ...]) -> Any:
        return (shape[0], shape[-1], *shape[1:-1]) if first else shape

    def trigger(target: Any, kit: Kit) -> None:
        layer = target(3, padding="causal", **options(kit), **(FIRST if first else {}))
        if built:
            layer.build(moved((None, None, None, 2)))
        state = layer.initial_state(2, step_shape=(2, 5) if first else (5, 2))
        x, outputs = _normal(*moved((2, 6, 5, 2))), []
        mask = np.broadcast_to(_MASK[..., None], (2, 6, 5)).copy()
        for steps, real in zip(np.split(x, [2], 1 + first), np.split(mask, [2], 1), strict=True):
            y, state = layer.step(steps.copy(), state, mask=real.copy())
            outputs.append(y)
        found, due = kit.ops.concatenate(outputs, 1 + first), layer(x, mask=mask)
        if first:
            found, due = (kit.ops.moveaxis(each, 1, -1) for each in (found, due))
        _require_same(kit, found, due, mask)

    return trigger


def decoding_habits(options: Options) -> list[Trigger]:
    ways = [(False, True), (True, True), (True, False)]
    return [decodes_from_a_step_shape(options, first=first, built=built) for first, built in ways]


def steps_at_inference_inside_training(options: Options) -> Trigger:
    def trigger(target: Any, kit: Kit) -> None:
        layer, x = target(3, padding="causal", **options(kit)), _normal(2, 6, 2)
        due, state = layer(x), layer.initial_state(2)
        parent = kit.layers.Lambda(lambda x: layer.step(x, state)[0], output_shape=(6, 3))
        _require_same(kit, parent(x, training=True), due)

    return trigger


def activations_in_both_layouts(**sizes: Any) -> list[Trigger]:
    def pair(last: Callable[[Kit], Any], first: Callable[[Kit], Any]) -> Trigger:
        return alike_in_both_layouts(
            lambda kit: {"activation": last(kit), **sizes},
            lambda kit: {"activation": first(kit), **sizes},
            masked=False,
        )

    return [
        pair(lambda kit: kit.layers.Softmax(1), lambda kit: "softmax"),
        pair(lambda kit: "softmax", lambda kit: kit.layers.Softmax(1)),
    ]
