"""A PyTorch function or module, set up for one case."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from layers_conform.errors import UsageError
from layers_conform.frameworks.torch.tensors import dtype_name, from_numpy, to_numpy
from layers_conform.seam import snippets
from layers_conform.seam.native import Held, NativeSubject
from layers_conform.seam.subject import Tensors, Variable
from layers_specs import Array


class TorchSubject(NativeSubject):
    """It has generators of its own, which stand in for PyTorch's global ones as it runs."""

    framework: Any
    noise_source = "the generator that `torch.manual_seed` seeds"
    _initial_state: tuple[tuple[Variable, Array], ...] = ()

    def reseed(self) -> None:
        devices = dict.fromkeys([torch.device("cpu"), self.framework.device])
        self._noise = {d: torch.Generator(d).manual_seed(self.seed).get_state() for d in devices}
        self._initial_noise = self._noise

    @contextlib.contextmanager
    def own_noise(self) -> Iterator[None]:
        theirs = _exchanged(self._noise)
        try:
            yield
        finally:
            self._noise = _exchanged(theirs)

    def is_module(self, value: Any) -> bool:
        return isinstance(value, torch.nn.Module)

    def _module(self) -> Any:
        # In float32 whatever the policy, so that it draws and rounds the same constants.
        with self.own_noise(), self.framework.in_float32():
            module = self.made()
        if not self.is_module(module):
            raise UsageError(f"The target makes a {type(module).__name__}, not a torch.nn.Module.")
        return module.to(self.framework.device, getattr(torch, self.policy.compute_dtype))

    def create_weights(self) -> None:
        if any(map(torch.nn.parameter.is_lazy, self.object.parameters())):
            with self.own_noise(), torch.no_grad():
                self.apply(self.tensors(), training=False)

    def _held(self) -> dict[str, Any]:
        return dict(self.object.named_parameters()) | dict(self.object.named_buffers())

    def _variables(self) -> list[Variable]:
        """Each is found anew when it is used, since a module may replace a buffer."""

        def find(name: str) -> Any:
            return functools.reduce(getattr, name.split("."), self.object)

        def assign(name: str, value: Array) -> None:
            with torch.no_grad():
                if find(name).shape == value.shape:  # A cache may have grown.
                    find(name).copy_(from_numpy(value))

        def variable(name: str, tensor: Any) -> Any:
            read, write = lambda: to_numpy(find(name)), functools.partial(assign, name)
            trainable = isinstance(tensor, torch.nn.Parameter) and tensor.requires_grad
            return Held(name, tuple(tensor.shape), dtype_name(tensor), trainable, read, write)

        return [variable(name, tensor) for name, tensor in self._held().items()]

    def weights(self) -> list[Variable]:
        return [variable for variable in self._variables() if "float" in variable.dtype]

    def trainable(self) -> Tensors:
        trainable = {key: v.name for key, v in self.variables.items() if v.trainable}
        return {key: self.object.get_parameter(name) for key, name in trainable.items()}

    def remember_state(self) -> None:
        variables = [] if self.object is None else self._variables()
        self._initial_state = tuple((variable, variable.numpy()) for variable in variables)
        self._initial_noise = self._noise

    def restore_state(self) -> None:
        for variable, value in self._initial_state:
            variable.assign(value)
        self._noise = self._initial_noise

    def decoder(self) -> Any:
        return self.object.eval()

    def forward(self) -> Callable[..., Any]:
        method: Callable[..., Any] = self.object.forward
        return method

    def apply(self, tensors: Tensors, *, training: bool | None) -> tuple[list[Any], Any]:
        outputs = self.tensors_only(self._call(self.case.arguments(tensors), tensors, training))
        return outputs, [None] * len(outputs)

    def call_unchanged(self, arguments: dict[str, Any], tensors: Tensors) -> None:
        with self.own_noise():
            self._call(arguments, tensors, self.case.training)

    def _call(self, nested: dict[str, Any], tensors: Tensors, training: bool | None) -> Any:
        if self.object is not None:
            self.object.train(bool(training))
        seed = {"seed": int(torch.randint(2**31, ()))} if self._takes_a_new_seed() else {}
        args, kwargs = self.arguments(nested, tensors, bool(training), **seed)
        return self.invoke(self.object, *args, **kwargs)

    def _takes_a_new_seed(self) -> bool:
        return self.case.spec.declared.random and self.takes("seed")

    def invoke(self, held: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_an_autograd_function(self.target.implementation) and not self.target.call:
            kind: Any = self.target.implementation
            return kind.apply(*self._in_order(args, kwargs))
        return super().invoke(held, *args, **kwargs)

    @classmethod
    def takes_options(cls, implementation: Any) -> Any:
        if not _is_an_autograd_function(implementation):
            return implementation
        takes_context = implementation.setup_context is torch.autograd.Function.setup_context
        return functools.partial(implementation.forward, *[None] * takes_context)

    def _in_order(self, args: Any, kwargs: Mapping[str, Any]) -> list[Any]:
        """`apply` takes no keywords, and `backward` returns a gradient for every argument."""
        bound = inspect.signature(self.callee()).bind(*args, **kwargs)
        bound.apply_defaults()
        return list(bound.args)

    def source(self, names: Mapping[str, str]) -> tuple[list[str], str]:
        seed = {"seed": snippets.Code(0)} if self._takes_a_new_seed() else {}
        if _is_an_autograd_function(self.target.implementation) and not self.target.call:
            code = {key: snippets.Code(name) for key, name in names.items()}
            args = self._in_order(*self.arguments(self.case.arguments(code), code, False, **seed))
            lines, call = snippets.target(self.target, None, args, {})
            return lines, call.replace("(", ".apply(", 1)
        lines, call = self._source(names, {}, **seed)
        if self.object is not None:
            place = f"{str(self.framework.device)!r}, torch.{self.policy.compute_dtype}"
            lines.append(f"layer.to({place}).train({self.case.training})")
        for key, variable in self.variables.items():
            value = snippets.literal(self.arranged(key, self.case.values[key]))
            getter = "get_parameter" if variable.trainable else "get_buffer"
            lines.append(f"layer.{getter}({variable.name!r}).data.copy_(torch.tensor({value}))")
        return lines, call


def _is_an_autograd_function(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, torch.autograd.Function)


def _exchanged(states: Mapping[Any, Any]) -> dict[Any, Any]:
    """Puts `states` in the global generators of their devices, and returns what was there."""
    before = {}
    for device, state in states.items():
        module, place = (
            (torch, ()) if device.type == "cpu" else (torch.get_device_module(device), (device,))
        )
        before[device] = module.get_rng_state(*place)
        module.set_rng_state(state, *place)
    return before
