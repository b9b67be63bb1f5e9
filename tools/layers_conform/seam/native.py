"""What a framework's own functions and modules share, where no Keras stands between."""

import abc
import copy
import dataclasses
import inspect
import secrets
from collections.abc import Callable, Mapping
from typing import Any

from layers_conform.errors import Unsuitable, UsageError
from layers_conform.reading.spec import Spec
from layers_conform.seam import snippets
from layers_conform.seam.subject import Subject, Tensors, Variable, parameters_of
from layers_conform.targets import Adapter
from layers_specs import Array, Layer


@dataclasses.dataclass(frozen=True)
class Held:
    """One array of a module, as a `Variable`."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    trainable: bool
    numpy: Callable[[], Array]
    assign: Callable[[Array], Any]


class NativeSubject(Subject):
    """Its weights have the policy's dtype, and it takes a mask as an argument.

    Attributes:
        seed: Seeds its construction and its noise.
    """

    is_keras = False

    @classmethod
    def fitted(cls, spec: Spec, target: Adapter) -> Adapter:
        """Leaves out a mask that it does not take, and says which arguments it lacks."""
        if spec.kind == "metric":
            raise UsageError(f"{spec.name} is a Keras metric, so its target must be one too.")
        make, is_function = cls.takes_options(target.implementation), spec.kind == "function"
        kind = getattr(make, "func", make)
        method = getattr(kind, "forward", None) or (
            kind.__call__ if isinstance(kind, type) else None
        )
        call = target.call or (make if is_function else method)
        if spec.mask and call and not _accepts(call, target.name("mask")):
            target = target.changed(cases={"mask": None, **target.cases})
        names = [*spec.parameters][1:] if is_function else [*spec.options]
        receiver = target.call if is_function and target.call else make
        lacking = [
            n
            for n in names
            if n != "seed" and target.name(n) and not _accepts(receiver, target.name(n))
        ]
        if lacking and spec.is_library:
            mapping = ", ".join(f"{name!r}: None" for name in lacking)
            raise UsageError(
                f"The target lacks these arguments of {spec.name}: {', '.join(lacking)}. Make it "
                f"`Adapter(target, arguments={{{mapping}}})`, with its own name in place of "
                "`None` for each that it has."
            )
        return target

    def _construct(self, seeded: bool) -> Any:
        spec, given = self.case.spec, self.case.names.get("seed")
        if any(isinstance(each, Layer) for each in leaves(self.options)):
            raise Unsuitable(
                "The spec gives it Keras layers. Replace them in an adapter's `cases`."
            )
        # With no spec, what it draws as it is made must equal what its reference drew.
        usual = 0 if spec.is_stand_in else self.case.seed
        self.seed = int(given) % 2**31 if given is not None else usual
        if given is None and not seeded:
            self.seed = secrets.randbits(31)
        if not self.takes("seed", self.target.implementation) or spec.declared.random:
            self.options.pop("seed", None)
        self.reseed()
        return None if spec.kind == "function" else self._module()

    @abc.abstractmethod
    def _module(self) -> Any:
        """Returns `self.made(...)`, in the policy's dtype and on the device."""

    @abc.abstractmethod
    def is_module(self, value: Any) -> bool: ...

    def remake(self, seed: int) -> None:
        """Constructs the module again, from another seed."""
        self.seed = seed
        self.reseed()
        self.object = self._module()

    def made(self, **offered: Callable[[], Any]) -> Any:
        """Calls the constructor, with those of `offered` that it asks for."""
        make = self.target.implementation
        if self.is_module(make):
            return copy.deepcopy(make)
        extra = {name: value() for name, value in offered.items() if name in parameters_of(make)}
        return make(**extra | self.constructor_arguments())

    def constructor_arguments(self) -> dict[str, Any]:
        return self.target.renamed(self.options) | self.sizes()

    def takes(self, name: str, function: Callable[..., Any] | None = None) -> bool:
        return self.target.name(name) in parameters_of(function or self.callee())

    def _pair(self, names: list[str], weights: list[Variable]) -> tuple[list[str], list[Variable]]:
        """Goes by name where it can. A constant that no spec declares stays as it was made."""
        by_name, paths = {w.name: w for w in weights}, [name.replace("/", ".") for name in names]
        if self.target.weights is None and set(paths) <= by_name.keys():
            chosen = [by_name.pop(path) for path in paths]
            return names, chosen + [weight for weight in by_name.values() if weight.trainable]
        if len(weights) > len(names) and not isinstance(self.target.weights, Mapping):
            weights = [weight for weight in weights if weight.trainable]
        if self.target.weights is None and len(names) == len(weights) > 1:
            pairs = ", ".join(f"{w.name} for {n}" for n, w in zip(names, weights, strict=True))
            self.assumption = f"Its weights have other names, and were taken in order: {pairs}."
        return super()._pair(names, weights)

    def arguments(
        self, nested: Mapping[str, Any], tensors: Tensors, training: Any, **offered: Any
    ) -> tuple[list[Any], dict[str, Any]]:
        """Adds the mask, and whichever of `training` and `offered` the call asks for and lacks."""
        args, kwargs = self.call_arguments(nested)
        if masks := [tensors[key] for key in self.case.keys("mask")]:
            kwargs[self.target.name("mask") or "mask"] = tensors.get("mask", masks)
        if self.object is not None:
            offered["training"] = training
        parameters = list(parameters_of(self.callee()).values())
        by_position = [p for p in parameters if p.kind is not inspect.Parameter.KEYWORD_ONLY]
        free = {p.name for p in parameters} - {p.name for p in by_position[: len(args)]}
        extra = {
            name: value for name, value in self.target.renamed(offered).items() if name in free
        }
        return args, extra | kwargs

    def step(self, tensors: Tensors, state: Any, *, mask_by_name: bool) -> tuple[Any, Any, Any]:
        mask = {"mask": tensors.get("mask")}
        (x,), others = self.call_arguments(self.case.arguments(tensors) | mask)
        y, after = self.decoder().step(x, state, **others)
        return y, None, after

    def tensors_only(self, outputs: Any) -> list[Any]:
        """With no spec, a `None` or a dict among the outputs is no fault."""
        if not self.case.spec.is_stand_in:
            return self.flat(outputs)
        return [each for each in leaves(outputs) if each is not None]

    def _source(
        self, names: Mapping[str, str], made_with: Mapping[str, str], **offered: snippets.Code
    ) -> tuple[list[str], str]:
        """The lines that construct it, and its call. `made_with` is what a constructor may ask."""
        code = {key: snippets.Code(name) for key, name in names.items()}
        args, kwargs = self.arguments(
            self.case.arguments(code), code, self.case.training, **offered
        )
        make = self.target.implementation
        asked = {k: snippets.Code(v) for k, v in made_with.items() if k in parameters_of(make)}
        given = None if self.object is None else asked | self.constructor_arguments()
        return snippets.target(self.target, given, args, kwargs, is_made=self.is_module(make))


def _accepts(function: Callable[..., Any], name: str | None) -> bool:
    parameters = parameters_of(function)
    takes_any = not parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    return name is not None and (name in parameters or takes_any)


def leaves(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return leaves([value[key] for key in sorted(value)])
    if isinstance(value, list | tuple):
        return [leaf for each in value for leaf in leaves(each)]
    return [value]
