"""The base of the layers that rewrite another layer's kernels."""

import inspect
from collections.abc import Sequence
from typing import Any, Self

import keras
from keras import ops

from layers_lib._backends.private_keras import sharing
from layers_lib._backends.private_keras.attachments import set_mask
from layers_lib._backends.private_keras.calls import autocast_to
from layers_lib._backends.private_keras.models import call_off_graph
from layers_lib._core import ragged
from layers_lib._core.dtypes import wide_dtype
from layers_lib._core.kernels import Kernel, check_known, kernels_of
from layers_lib._core.keywords import require_taken, taken_by
from layers_lib._core.masks import with_mask
from layers_lib._core.wrapping import inherited_policy, require_built, require_decoder, unlinked


class KernelWrapper(keras.layers.Layer):
    """Calls `layer` with the kernels that `rewritten` gives, and never changes `layer` itself."""

    def __init__(self, layer: Any, **kwargs: Any) -> None:
        check_known(layer)
        kwargs["dtype"] = inherited_policy(layer, kwargs.get("dtype"))
        super().__init__(**{"trainable": layer.trainable, "autocast": False} | kwargs)
        if layer.trainable != self.trainable:
            layer.trainable = self.trainable
        self.layer = layer
        sharing.keep_shared(layer)
        self.supports_masking = layer.supports_masking

    def rewritten(self, kernel: Kernel, value: Any, training: bool) -> Any:
        """Returns what stands in for `kernel`, in the dtype of its `value`: float32 or float64."""
        raise NotImplementedError

    def build(self, input_shape: Any) -> None:
        if not self.layer.built:
            self.layer.build(input_shape)

    def _kernels(self) -> list[Kernel]:
        return kernels_of(self.layer)

    def _read(self, kernel: Kernel) -> Any:
        with autocast_to(None):
            return ops.cast(kernel.value(), wide_dtype(self.variable_dtype))

    def _values(self, training: bool) -> list[Any]:
        return [self.rewritten(kernel, self._read(kernel), training) for kernel in self._kernels()]

    def _stand_in(self, values: Sequence[Any]) -> Any:
        pairs = zip(self._kernels(), values, strict=True)
        swaps = {id(kernel.variable): ops.cast(v, self.compute_dtype) for kernel, v in pairs}
        return _view(self.layer, swaps)

    def call(self, inputs: Any, mask: Any = None, training: bool = False, **kwargs: Any) -> Any:
        ragged.refuse(inputs)  # As every layer that has such kernels does, less clearly.
        layer = self._stand_in(self._values(training))
        if mask is not None and "mask" in inspect.signature(layer.call).parameters:
            kwargs["mask"] = mask  # Keras does not fill it in beside an `initial_state`.
        return layer(with_mask(inputs, mask), training=training, **kwargs)

    def fold(self) -> Any:
        """Returns a plain copy of `layer` that holds the kernels of inference."""
        if not self.built:
            raise ValueError(f"Layer {self.name!r} is not built. Call it before `fold`.")
        config = self.layer.get_config() | {"name": self.name}
        plain = type(self.layer).from_config(config)
        plain.build_from_config(self.get_build_config())
        # Keras 3.15 orders a float8 layer's weights by whether it was built or became so.
        by_name = (sorted(each.weights, key=lambda w: w.name) for each in (plain, self.layer))
        for copy, weight in zip(*by_name, strict=True):
            copy.assign(weight)
        for kernel, value in zip(kernels_of(plain), self._values(False), strict=True):
            kernel.variable.assign(ops.cast(value, kernel.variable.dtype))
        return plain

    def _inner_layers(self) -> list[Any]:
        return [self.layer]

    def initial_state(
        self, batch_size: Any, *, step_shape: Any = None, max_length: int | None = None
    ) -> Any:
        """Returns the state before the first step."""
        require_decoder("`layer`", self.layer)
        limit = taken_by(self.layer, "initial_state", max_length=max_length)
        state = self.layer.initial_state(batch_size, step_shape=step_shape, **limit)
        if not self.built:
            self.build(self.layer.get_build_config()["input_shape"])
        return state

    def step(self, x: Any, state: Any, *, mask: Any = None, **keywords: Any) -> tuple[Any, Any]:
        """Returns the outputs for the next steps, `x`, and the state after them."""
        require_decoder("`layer`", self.layer)
        require_built(self)
        require_taken(self, "step", keywords)
        keywords = taken_by(self.layer, "step", **keywords)
        y, state = self._stand_in(self._values(False)).step(x, state, mask=mask, **keywords)
        return y, state

    def compute_output_spec(self, inputs: Any, mask: Any = None, **kwargs: Any) -> Any:
        if mask is not None:
            inputs = unlinked(inputs)
            set_mask(inputs, mask)
        outputs = call_off_graph(self.layer, inputs, **kwargs)
        return keras.tree.map_structure(unlinked, outputs)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return self.layer.compute_output_shape(input_shape)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        return self.layer.compute_mask(inputs, previous_mask)

    def get_config(self) -> dict[str, Any]:
        if self.built:
            self._kernels()  # Refuses to store a layer that loading would refuse.
        config = super().get_config()
        config.pop("dtype")  # The layer's config has it.
        return config | sharing.held_configs(layer=self.layer)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        arguments = sharing.held_layers(config, "layer")
        trainable = arguments["layer"].trainable
        wrapper = cls(**arguments)
        if wrapper.layer.trainable != trainable:  # It was frozen or thawed on its own.
            wrapper.layer.trainable = trainable
        return wrapper


def _view(layer: Any, swaps: dict[int, Any]) -> Any:
    """Returns a shallow copy in which variables are swapped by `id`. Other threads never see it."""
    view = object.__new__(type(layer))
    for name, value in vars(layer).items():
        if name == "_modules":  # Where PyTorch keeps a layer's layers.
            value = {key: _swapped(key, part, swaps) for key, part in value.items()}
        vars(view)[name] = _swapped(name, value, swaps)
    return view


def _swapped(name: str, value: Any, swaps: dict[int, Any]) -> Any:
    holds_kernels = name in ("cell", "forward_layer", "backward_layer")
    return _view(value, swaps) if holds_kernels else swaps.get(id(value), value)
