"""The residual connection."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Self

import keras
from keras import ops

from layers_lib._backends.private_keras import sharing
from layers_lib._backends.private_keras.models import call_off_graph
from layers_lib._core import ragged
from layers_lib._core.arguments import boolean
from layers_lib._core.decoding import Stepper, sequence_shape, step_shape_of
from layers_lib._core.keywords import (
    BuiltWithKeywords,
    require_reach,
    require_taken,
    require_value_reach,
    taken_by,
)
from layers_lib._core.layout import CHANNELS_LAST, layout_of
from layers_lib._core.masks import mask_of, with_mask
from layers_lib._core.ragged import is_ragged
from layers_lib._core.shapes import Shape, can_be_equal, shape_of
from layers_lib._core.templates import check_stepwise
from layers_lib._core.tensors import as_tensor, exact_sum
from layers_lib._core.wrapping import require_built, require_decoder
from layers_lib.memory.wrapper import Recompute
from layers_lib.normalization.templates import NormTemplate
from layers_lib.regularization.dropout import Dropout


@keras.saving.register_keras_serializable(package="layers_lib")
class Residual(BuiltWithKeywords):
    """Adds a layer's outputs to its inputs, with a norm before the layer or after the sum.

    `y = x + gate * dropout(layer(norm(x)))`, or `y = norm(x + gate * dropout(layer(x)))`

    An attention layer, whose call takes a `query` and a `value`, attends to its own inputs unless a
    `value` is given. `build` knows of no other keywords, so if you call it yourself and they affect
    the weights of `layer`, build that first. The weights are `gate` if there is one, the norm's,
    then those of `layer`.

    Args:
        layer: Any layer that keeps the shape of its inputs.
        norm: A name, a layer to copy or `None`, as in `ConvBlock`. Around one of our
            channels-first layers it is as in a channels-first block. Otherwise a name means the
            last axis.
        norm_first: Whether the norm comes before `layer`. Otherwise it comes after the sum.
        rezero: Whether `gate` is a trained number that starts at 0. Otherwise it is 1.
        rate: The probability of dropping in training, as in `Dropout`.
        shared_axes: As in `Dropout`. Sharing all but the batch axis gives stochastic depth.
        seed: Makes the sequence of draws repeatable.

    Call arguments:
        inputs: `Float[batch time depth]`, or any other rank. Other keywords are passed to `layer`.
            Ragged inputs work if `layer` and the norm take them.
        mask: `Bool[batch time]`. The norm and `layer` both get it, and it is passed on.
        training: Whether to drop. Passed to the norm and to `layer`.

    Returns:
        `Float[batch time depth]`, in the layer's compute dtype.

    Methods:
        initial_state: `initial_state(batch_size, *, step_shape=None, max_length=None)` starts
            decoding, as in `Conv`. The state is that of `layer`.
        step: `step(x, state, *, mask=None, **call_keywords)` returns `(y, state)`, with no dropout.
            `layer` gets the keywords that it takes.

    Raises:
        TypeError: If `layer` is not a Keras layer.
        ValueError: If `norm` is not a known name, a layer or `None`.
        ValueError: If `norm_first` or `rezero` is not a boolean.
        ValueError: If `Dropout` would refuse `rate`, `shared_axes` or `seed`.
        ValueError: If `layer` does not return one tensor of the shape that it was given.
        ValueError: In decoding, if `layer` has no `step`, or `norm` looks at other steps.

    Examples:
        >>> x, total = np.array([[[1.0, 3.0]]]), Conv(2, 1, kernel_initializer="ones")
        >>> Residual(total, norm=None)(x)
        [[[5.000, 7.000]]]
        >>> Residual(total, norm_first=False)(x)
        [[[-1.000, 1.000]]]
        >>> Residual(total, norm=None, rezero=True)(x)
        [[[1.000, 3.000]]]

    References:
        Xiong et al., 2020, "On Layer Normalization in the Transformer Architecture",
        arXiv:2002.04745. Bachlechner et al., 2020, "ReZero is All You Need", arXiv:2003.04887.
    """

    def __init__(
        self,
        layer: Any,
        *,
        norm: Any = "layer",
        norm_first: bool = True,
        rezero: bool = False,
        rate: float = 0.0,
        shared_axes: int | Sequence[int] = (),
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(layer, keras.Layer):
            raise TypeError(
                "`layer` must be a Keras layer; put a function in a `keras.layers.Lambda`. "
                f"Received: layer={layer!r}"
            )
        # Other keywords are the layer's own to cast: they may be positions, say.
        super().__init__(**{"autocast": False, **kwargs})
        self.norm_first = boolean("norm_first", norm_first)
        self.rezero = boolean("rezero", rezero)
        self._layout = layout_of(layer)
        self._given_norm = None if norm is None else NormTemplate.of_norm(norm)
        self._norm = self._given_norm and self._given_norm.as_norm_in(self._layout)
        self.norm_layer: Any = self._norm.make("norm", self.dtype_policy) if self._norm else None
        self.layer = layer
        sharing.keep_shared(layer)
        self.dropout = Dropout(
            rate, shared_axes=shared_axes, seed=seed, name="dropout", dtype=self.dtype_policy
        )
        self.supports_masking = True
        self._built_shape: Shape | None = None
        if not self.trainable:  # Keras's constructor does not pass this on.
            for part in filter(None, (self.norm_layer, layer)):
                part.trainable = False

    def build(self, input_shape: Shape) -> None:
        if self.rezero:
            self.gate = self.add_weight(name="gate", shape=(), initializer="zeros", autocast=False)
        x = keras.KerasTensor(input_shape, self.compute_dtype)
        self._normalized(x, None, training=False)
        self.dropout(x)
        keywords = self._take_first_keywords()
        if not self.layer.built:
            call_off_graph(self.layer, x, **(self._own_value(x) | keywords))
        self._built_shape = tuple(input_shape)

    def _own_value(self, x: Any) -> dict[str, Any]:
        layer = self.layer.layer if isinstance(self.layer, Recompute) else self.layer
        attends = {"query", "value"} <= inspect.signature(layer.call).parameters.keys()
        return {"value": x} if attends else {}

    def call(self, inputs: Any, mask: Any = None, training: bool = False, **kwargs: Any) -> Any:
        require_reach(self, "call", kwargs)
        require_value_reach(self, "call", kwargs)

        def branch(x: Any) -> Any:
            return self.layer(x, training=training, **(self._own_value(x) | kwargs))

        return self._run(inputs, mask_of(inputs, mask), branch, training)

    def _run(self, inputs: Any, mask: Any, branch: Callable[[Any], Any], training: bool) -> Any:
        def normalized(x: Any, wanted: bool) -> Any:
            return with_mask(self._normalized(x, mask, training) if wanted else x, mask)

        convert = ops.cast if is_ragged(inputs) else as_tensor
        x = convert(inputs, self.compute_dtype)
        added = branch(normalized(x, self.norm_first))
        if not ops.is_tensor(added) or not can_be_equal(shape_of(x), shape_of(added)):
            shapes = keras.tree.map_structure(
                lambda y: shape_of(y) if hasattr(y, "shape") else y, added
            )
            raise ValueError(
                f"`layer` must return one tensor of its inputs' shape, {shape_of(x)}. Give it "
                f"{x.shape[-1]} units, and no strides. Received: outputs of shape {shapes}"
            )
        added = self.dropout(ops.cast(added, x.dtype), training=training)
        return normalized(self._sum(x, added), not self.norm_first)

    def _normalized(self, x: Any, mask: Any, training: bool) -> Any:
        if self._norm is None:
            return x
        if self._layout == CHANNELS_LAST:  # Only then may `x` be ragged.
            return self.norm_layer(with_mask(x, mask), training=training)
        x = with_mask(self._layout.to_last(x), mask)
        return self._layout.from_last(self._norm.call(self.norm_layer, x, training=training))

    def _sum(self, x: Any, added: Any) -> Any:
        if is_ragged([x, added]):
            x = ragged.in_the_same_rows(x, [added])
            return x.with_flat_values(self._sum(x.flat_values, added.flat_values))
        if self.rezero:
            added = added * ops.cast(self.gate, x.dtype)
        return exact_sum([x, added])

    def _inner_layers(self) -> list[Any]:
        return [self.layer]

    def initial_state(
        self, batch_size: Any, *, step_shape: Any = None, max_length: int | None = None
    ) -> Any:
        """Returns the state before the first step."""
        require_decoder("`layer`", self.layer)
        shape = sequence_shape(self, self._built_shape, step_shape)
        if self._norm:
            check_stepwise("norm", self._norm, self._layout.shape_to_last(shape))
        limit = taken_by(self.layer, "initial_state", max_length=max_length)
        return self.layer.initial_state(batch_size, step_shape=step_shape_of(self, shape), **limit)

    def step(self, x: Any, state: Any, *, mask: Any = None, **keywords: Any) -> tuple[Any, Any]:
        """Returns the outputs for the next steps, `x`, and the state after them."""
        require_decoder("`layer`", self.layer)
        require_built(self)
        require_taken(self, "step", keywords)
        keywords = taken_by(self.layer, "step", **keywords)
        mask = mask_of(x, mask)
        stepper = Stepper([state], 1)
        branch = functools.partial(stepper, self.layer, mask=mask, **keywords)
        y = self._run(x, mask, branch, training=False)
        return y, stepper.after[0]

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return tuple(input_shape)

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        # Traces `call`, which checks what `layer` returns.
        return keras.Operation.compute_output_spec(self, *args, **kwargs)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            **sharing.held_configs(layer=self.layer),
            "norm": self._given_norm and self._given_norm.serialized(),
            "norm_first": self.norm_first,
            "rezero": self.rezero,
            **{name: getattr(self.dropout, name) for name in ("rate", "shared_axes", "seed")},
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**sharing.held_layers(config, "layer"))
