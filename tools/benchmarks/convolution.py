"""Times `Conv` and `ConvBlock` against the same models from stock Keras layers."""

from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
from keras import layers

import layers_lib as ll
from benchmarks import timing


def case(name: str, shape: tuple[int, ...], ours: Any, stock: Sequence[Any]) -> timing.Case:
    models = [keras.Sequential([keras.Input(shape[1:]), *stack]) for stack in ([ours], stock)]
    models[0].set_weights(models[1].get_weights())
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    label = f"{name}, {'x'.join(map(str, shape))}"
    # Loose enough for the few ReLU inputs that rounding moves across zero.
    return timing.Case(label, _Training(models[0]), _Training(models[1]), [x], tolerance=2e-3)


class _Training:
    """Calls a model as `fit` does, so that batch norm takes the batch's statistics."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.trainable_variables = model.trainable_variables

    def __call__(self, x: Any) -> Any:
        return self.model(x, training=True)


def _stock_block(filters: int, norms: Sequence[Any]) -> Iterator[Any]:
    for norm in norms:
        yield from (layers.ReLU(), layers.Conv2D(filters, 3, padding="same", use_bias=False), norm)


def cases() -> Iterator[timing.Case]:
    audio, images = (8, 4096, 64), (16, 32, 32, 64)
    yield case(
        "1-D causal, dilation 8",
        audio,
        ll.Conv(64, 3, padding="causal", dilation_rate=8),
        [layers.Conv1D(64, 3, padding="causal", dilation_rate=8)],
    )
    yield case("2-D", images, ll.Conv(64, 3), [layers.Conv2D(64, 3, padding="same")])
    yield case(
        "2-D separable",
        images,
        ll.Conv(64, 3, separable=True),
        [layers.SeparableConv2D(64, 3, padding="same")],
    )
    yield case(
        "2-D, 4 groups",
        images,
        ll.Conv(64, 3, groups=4),
        [layers.Conv2D(64, 3, padding="same", groups=4)],
    )
    yield case(
        "Block of two, layer norm",
        images,
        ll.ConvBlock(64, kernel_sizes=[3, 3]),
        list(_stock_block(64, [layers.LayerNormalization(epsilon=1e-6) for _ in range(2)])),
    )
    yield case(
        "Block of two, batch norm",
        images,
        ll.ConvBlock(64, kernel_sizes=[3, 3], norm="batch"),
        list(_stock_block(64, [layers.BatchNormalization() for _ in range(2)])),
    )


if __name__ == "__main__":
    timing.run(lambda: timing.compare(cases()))
