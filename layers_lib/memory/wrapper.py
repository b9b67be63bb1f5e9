"""Recomputation of a layer."""

import functools
from typing import Any, Self

import keras
import numpy as np

from layers_lib._backends import backend
from layers_lib._backends.private_keras import sharing
from layers_lib._backends.private_keras.models import build_for_call, call_off_graph, saved_kind
from layers_lib._core.symbolic import as_written
from layers_lib._core.tensors import as_tensor
from layers_lib._core.wrapping import inherited_policy, unlinked
from layers_lib.memory.function import is_symbolic

_register = keras.saving.register_keras_serializable(package="layers_lib", name="Recompute")


class _InnerName(str):
    """The name of an attribute of the wrapped layer, even if the wrapper has one like it."""


def _of_the_wrapped_layer(name: str) -> property:
    """Keras's property `name`, which is the wrapped layer's once there is one."""
    stock = getattr(keras.Layer, name)

    def read(self: Any) -> Any:
        return getattr(self._wrapped, name) if "_wrapped" in vars(self) else stock.fget(self)

    return property(read, stock.fset)


@_register
class Recompute(keras.Layer):
    """Runs a layer without keeping its activations for the backward pass.

    The layer runs again when its gradient is needed, as in `recompute_grad` and within its
    limits. It gives the same values and the same gradients as the layer alone. State is updated
    once. Every call argument goes to the layer, and its outputs and their masks come back.

    The wrapper takes the layer's place, name and public attributes, and `.layer` is the layer
    itself. Weights move both ways between a wrapped and an unwrapped model, through `set_weights`
    and `.weights.h5` files. Setting an attribute sets the layer's. To use the layer twice in one
    model, share the wrapper or give it a `name` of its own. Only a shared wrapper stays tied in a
    clone.

    Args:
        layer: Any Keras layer or model.

    Call arguments:
        inputs: `Float[batch *positions depth]`. Or whatever else `layer` takes.
        mask: `Bool[batch *positions]`. Treated as `layer` treats it.
        training: Passed to `layer`.

    Returns:
        `Float[batch *positions depth]`, or whatever else `layer` returns.

    Raises:
        TypeError: If `layer` is not a Keras layer.
        ValueError: If `layer` does what cannot run twice, as `recompute_grad` defines it.
        ValueError: If an `activity_regularizer` or a `dtype` is given to the wrapper and not to
            `layer`.

    Examples:
        >>> Recompute(LayerNorm())(np.array([[1.0, 3.0]]))
        [[-1.000, 1.000]]
        >>> norm = LayerNorm()
        >>> Recompute(norm).layer is norm
        True
    """

    def __new__(cls, layer: Any, **kwargs: Any) -> Any:
        own = cls is Recompute and isinstance(layer, keras.Layer)
        return super().__new__(_named_after(type(layer).__name__) if own else cls, layer, **kwargs)

    def __init__(self, layer: keras.Layer, **kwargs: Any) -> None:
        if not isinstance(layer, keras.Layer):
            raise TypeError(
                "`layer` must be a Keras layer; for a function, use `recompute_grad`. "
                f"Received: layer={layer!r}"
            )
        if kwargs.get("activity_regularizer") is not None:
            raise ValueError("Give `activity_regularizer` to `layer` itself, not to `Recompute`.")
        kwargs["dtype"] = inherited_policy(layer, kwargs.get("dtype"))
        super().__init__(**{"name": layer.name, "trainable": layer.trainable} | kwargs)
        if "trainable" in kwargs and layer.trainable != kwargs["trainable"]:
            layer.trainable = kwargs["trainable"]
        self._wrapped = layer
        object.__setattr__(self, "_wrapped", layer)  # PyTorch keeps a layer's layers elsewhere.
        sharing.keep_shared(layer)
        self.supports_masking = layer.supports_masking

    # The wrapper has no settings of its own, so that the two can never disagree.

    trainable = _of_the_wrapped_layer("trainable")
    dtype_policy = _of_the_wrapped_layer("dtype_policy")

    def __setattr__(self, name: str, value: Any) -> None:
        is_own = name[0] == "_" or name in vars(self) or hasattr(keras.Layer, name)
        if "_wrapped" in vars(self) and (not is_own or name in ("trainable", "dtype_policy")):
            setattr(self._wrapped, name, value)
        if is_own or "_wrapped" not in vars(self):
            super().__setattr__(name, value)

    @as_written
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Casting, masks and `training` are left to the wrapped layer, so they are exactly its own.
        if is_symbolic(args, kwargs):
            outputs = keras.Operation.symbolic_call(self, *args, **kwargs)
        else:
            outputs = self.call(*args, **kwargs)
        self.built = True
        return outputs

    def call(self, inputs: Any = None, *args: Any, mask: Any = None, **kwargs: Any) -> Any:
        if mask is not None:
            kwargs["mask"] = mask
        positional = (inputs, *args) if inputs is not None or args else ()
        if not self._wrapped.built:  # Some layers cannot build inside a stateless scope.
            tensors = keras.tree.map_structure(_array_to_tensor, (positional, kwargs))
            build_for_call(self._wrapped, *tensors)
        return backend.recomputation.call_recomputed(self._wrapped, *positional, **kwargs)

    def build(self, input_shape: Any) -> None:
        if not self._wrapped.built:
            self._wrapped.build_from_config({"input_shape": input_shape})

    def _inner_layers(self) -> list[Any]:
        return [self._wrapped]

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        return keras.tree.map_structure(unlinked, call_off_graph(self._wrapped, *args, **kwargs))

    def compute_output_shape(self, *args: Any, **kwargs: Any) -> Any:
        return self._wrapped.compute_output_shape(*args, **kwargs)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        return self._wrapped.compute_mask(inputs, previous_mask)

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        config.pop("dtype")  # The layer's config has it.
        return config | sharing.held_configs(layer=self._wrapped)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**sharing.held_layers(config, "layer"))

    def __reduce__(self) -> Any:
        load, arguments = super().__reduce__()
        # Keras's loader is a method of the class, and pickle cannot import one like `[Dense]`.
        return getattr(Recompute, load.__name__), arguments

    # Keras files a layer's weights under its class's name and the attributes in its `dir`. The
    # wrapper shows those of the wrapped layer, so that one file fits both.

    def __dir__(self) -> list[str]:
        return [_InnerName(name) for name in dir(self._wrapped) if name != "_wrapped"]

    def __getattr__(self, name: str) -> Any:
        if "_wrapped" not in vars(self) or (name[0] == "_" and not isinstance(name, _InnerName)):
            if hasattr(super(), "__getattr__"):  # PyTorch's, for what it keeps elsewhere.
                return super().__getattr__(name)
            raise AttributeError(f"'Recompute' object has no attribute '{name}'")
        if name == "layer" and not isinstance(name, _InnerName):
            return self._wrapped
        return getattr(self._wrapped, name)

    def _obj_type(self) -> str:
        return saved_kind(self._wrapped)

    def save_own_variables(self, store: Any) -> None:
        self._wrapped.save_own_variables(store)

    def load_own_variables(self, store: Any) -> None:
        self._wrapped.load_own_variables(store)


@functools.cache
def _named_after(class_name: str) -> Any:
    """Returns a subclass such as `[Dense]`, whose name Keras files as it does `Dense`."""
    subclass = type(f"[{class_name}]", (Recompute,), {"__module__": __name__})
    _register(subclass)  # It is saved as `Recompute`,
    _register(Recompute)  # and that name still loads the base class.
    return subclass


def _array_to_tensor(value: Any) -> Any:
    return as_tensor(value) if isinstance(value, np.ndarray) else value
