"""A Keras layer, loss or metric, or a function that is written for Keras, set up for one case."""

import contextlib
import inspect
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import keras
from keras.src.backend.common import masking  # Keras has no public way to attach or read a mask.
from keras.src.random.seed_generator import global_seed_generator

from layers_conform.cases.axes import known_sizes
from layers_conform.cases.case import Axis
from layers_conform.errors import Unsuitable
from layers_conform.frameworks.keras.construction import (
    construct,
    global_policy,
    image_data_format,
    implemented,
    takes_dtype,
)
from layers_conform.frameworks.keras.kit import KerasKit
from layers_conform.seam import snippets
from layers_conform.seam.subject import Subject, Tensors, Variable
from layers_specs import Array

keras_mask = masking.get_keras_mask


def with_keras_mask(tensor: Any, mask: Any) -> Any:
    """Attaches `mask` to a copy of `tensor`, as an earlier layer would have."""
    tensor = keras.ops.copy(tensor)
    masking.set_keras_mask(tensor, mask)
    return tensor


class KerasSubject(Subject):
    """Its weights are float32 under a 16-bit policy, and masks travel with the tensors."""

    is_keras = True
    kit = KerasKit()
    noise_source = "a `keras.random.SeedGenerator` that is an attribute of the layer"
    _initial_state: tuple[tuple[Any, Array], ...] = ()

    @classmethod
    def names(cls) -> dict[str, Any]:
        return {"keras": keras}

    @classmethod
    def seed_globally(cls, seed: int) -> None:
        keras.utils.set_random_seed(seed)

    @classmethod
    @contextlib.contextmanager
    def checking(cls, device: Any) -> Iterator[None]:
        # On PyTorch, Keras picks a device of its own.
        is_torch = keras.backend.backend() == "torch"
        placed = keras.device(str(device)) if is_torch else contextlib.nullcontext()
        with global_policy("float32"), image_data_format("channels_last"), placed:
            yield

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        if self.policy.compute_dtype != "float64" or keras.backend.backend() == "tensorflow":
            yield
            return
        if not hasattr(keras.config, "x64_mode"):
            raise Unsuitable("On this backend, Keras computes in float64 from version 3.16 on.")
        before = keras.config.x64_mode()
        with self.framework.in_float64(throughout=False):
            keras.config.set_x64_mode("explicit_x64")
            try:
                yield
            finally:
                keras.config.set_x64_mode(before)

    def _construct(self, seeded: bool) -> Any:
        spec, name, seed = self.case.spec, self.policy.name, self.case.seed
        if seeded:
            random.seed(seed)  # Where Keras finds a seed that it was not given.
            if "seed" in self.options and self.options["seed"] is None:
                self.options["seed"] = seed
        if spec.kind == "function":
            self.options = {key: implemented(value) for key, value in self.options.items()}
            if seeded:
                self.reseed()
            return None
        options = self.options | self.sizes()
        if spec.kind == "layer" and takes_dtype(self.target):
            return construct(self.target, options, None if name == "float32" else name)
        with global_policy(name):
            return construct(self.target, options, name if name == "float64" else None)

    def reseed(self) -> None:
        if self.case.spec.declared.random:
            self.options["seed"] = keras.random.SeedGenerator(self.case.seed)

    def create_weights(self) -> None:
        self.apply(self.tensors(), training=False)

    def build_on(self, symbolic_inputs: Tensors) -> Self:
        if self.case.spec.kind == "layer":
            self.call(self.case.arguments(symbolic_inputs))
            self.adopt(self.object)
        return self

    def symbolic_inputs(self, unknown: set[Axis]) -> Tensors:
        sizes = known_sizes(self.case, unknown)
        return {
            key: keras.KerasTensor(sizes[key], keras.backend.standardize_dtype(tensor.dtype))
            for key, tensor in self.tensors().items()
        }

    def weights(self) -> list[Variable]:
        return list(self.object.weights)

    def trainable(self) -> Tensors:
        return {key: v.value for key, v in self.variables.items() if v.trainable}

    def remember_state(self) -> None:
        variables = self.object.variables if self.case.spec.kind == "layer" else []
        self._initial_state = tuple((variable, variable.numpy()) for variable in variables)

    def restore_state(self) -> None:
        with self.scope():
            for variable, value in self._initial_state:
                variable.assign(value)

    def forward(self) -> Callable[..., Any]:
        method: Callable[..., Any] = getattr(self.object, "call", self.object)
        return method

    def call(self, arguments: Mapping[str, Any], **extra: Any) -> Any:
        """Calls a function or a layer with its tensor arguments."""
        args, kwargs = self.call_arguments(arguments)
        return self.invoke(self.object, *args, **kwargs, **extra)

    def apply(self, tensors: Tensors, *, training: bool | None) -> tuple[list[Any], Any]:
        kind = self.case.spec.kind
        if kind == "metric":
            self.object.reset_state()
        if kind in ("loss", "metric"):
            return [self.score(tensors)], [None]
        outputs = self.flat(self.call(self.masked_arguments(tensors), **self._mode(training)))
        return outputs, [keras_mask(output) for output in outputs]

    def _mode(self, training: bool | None) -> dict[str, Any]:
        if self.case.spec.kind != "layer" or training is None:
            return {}
        # A layer takes it on behalf of a `call` that does not, for its sublayers.
        is_layer = isinstance(self.object, keras.Layer) and not self.target.call
        takes_it = is_layer or "training" in inspect.signature(self.callee()).parameters
        return {"training": training} if takes_it else {}

    def added_loss(self) -> Any:
        """What its latest call gave to `add_loss`."""
        weights = [w for w in self.object.trainable_weights if w.regularizer]
        penalties = sum(w.regularizer(w) for w in weights)
        return sum(self.object.losses, keras.ops.zeros(())) - penalties

    def score(self, tensors: Tensors) -> Any:
        """Gives one batch to a loss or a metric."""
        y_true, y_pred, *weight = self.masked_arguments(tensors).values()
        return self.object(y_true, y_pred, sample_weight=next(iter(weight), None))

    def masked_arguments(self, tensors: Tensors) -> dict[str, Any]:
        masked = {
            k: with_keras_mask(tensors[k], tensors[m]) for k, m in self.case.mask_keys().items()
        }
        return self.case.arguments({**tensors, **masked})

    def decoder(self) -> Any:
        return self.object

    def step(self, tensors: Tensors, state: Any, *, mask_by_name: bool) -> tuple[Any, Any, Any]:
        if mask_by_name and "mask" in tensors:
            arguments = {**self.case.arguments(tensors), "mask": tensors["mask"]}
        else:
            arguments = self.masked_arguments(tensors)
        (x,), others = self.call_arguments(arguments)
        y, after = self.object.step(x, state, **others)
        return y, keras_mask(y), after

    def call_unchanged(self, arguments: dict[str, Any], tensors: Tensors) -> None:
        if self.case.spec.kind in ("loss", "metric"):
            y_true, y_pred, *weight = arguments.values()
            self.object(y_true, y_pred, sample_weight=next(iter(weight), None))
        else:
            self.call(arguments, **self._by_name(tensors))

    def _by_name(self, tensors: Tensors) -> dict[str, Any]:
        """`training`, and the mask as an argument where the layer takes one."""
        masks = [tensors[key] for key in self.case.keys("mask")]
        takes_mask = masks and "mask" in inspect.signature(self.callee()).parameters
        mask = {"mask": tensors.get("mask", masks)} if takes_mask else {}
        return self._mode(self.case.training) | (mask if self.object is not None else {})

    # For a framework whose gradients need a pure function.

    def _all_variables(self) -> list[Any]:
        seed = self.options.get("seed", 0)
        if seed is None and self.case.spec.declared.random:
            seed = global_seed_generator()
        generator = [seed.state] if isinstance(seed, keras.random.SeedGenerator) else []
        return [*getattr(self.object, "variables", []), *generator]

    def tree(self) -> Any:
        if not getattr(self.object, "built", True):  # In a trace, its weights would be tracers.
            self.call(self.case.arguments(self.symbolic_inputs(set())))
        return [variable.value for variable in self._all_variables()]

    def apply_to(
        self, tree: Any, trainable: Tensors, tensors: Tensors
    ) -> tuple[list[Any], Any, Any]:
        variables = self._all_variables()
        given = [(self.variables[key], value) for key, value in trainable.items()]
        with keras.StatelessScope([*zip(variables, tree, strict=True), *given]) as scope:
            outputs, masks = self.apply(tensors, training=self.case.training)
        return outputs, masks, [scope.get_current_value(variable) for variable in variables]

    def commit(self, tree: Any) -> None:
        for variable, value in zip(self._all_variables(), tree, strict=True):
            variable.assign(value)

    def source(self, names: Mapping[str, str]) -> tuple[list[str], str]:
        case, code = self.case, {key: snippets.Code(name) for key, name in names.items()}
        if self.object is None:
            args, kwargs = self.call_arguments(case.arguments(code))
            seed = {"seed": case.seed} if case.spec.declared.random else {}
            return snippets.target(self.target, None, args, kwargs | seed)
        made_with = self.target.renamed(self.options) | self.sizes()
        if self.policy.name != "float32" and takes_dtype(self.target):
            made_with["dtype"] = self.policy.name
        if case.spec.kind != "layer":
            args = [x for x in case.arguments(code).values() if x is not None]
            lines, call = snippets.target(self.target, made_with, args, {})
            masks = [f"{code[k]}._keras_mask = {code[m]}" for k, m in case.mask_keys().items()]
            return [*lines, *masks], call
        args, kwargs = self.call_arguments(case.arguments(code))
        lines, call = snippets.target(self.target, made_with, args, kwargs | self._by_name(code))
        order = {id(weight): index for index, weight in enumerate(self.object.weights)}
        assignments = [
            f"layer.weights[{order[id(v)]}].assign("
            f"np.array({snippets.literal(self.arranged(key, case.values[key]))}))"
            for key, v in self.variables.items()
        ]
        return [*lines, *([f"{call}  # Builds it."] if assignments else []), *assignments], call
