"""PyTorch, behind the seam."""

import contextlib
import inspect
import re
import textwrap
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch

from layers_conform.errors import CannotRun, UsageError, Violation
from layers_conform.frameworks.torch import tensors as conversion
from layers_conform.frameworks.torch.settings import (
    Listing,
    Storages,
    Widening,
    default_dtype,
    exact_products,
)
from layers_conform.frameworks.torch.subject import TorchSubject
from layers_conform.seam import snippets
from layers_conform.seam.framework import COTANGENT, Framework, Penalty, Scored
from layers_conform.seam.subject import Call, Subject, Tensors
from layers_specs import Array

COMPILED = "under torch.compile"
_TRANSFORMS = re.compile(r"conv(_transpose)?\dd|convolution|fft")


def own_noise(subject: Subject) -> AbstractContextManager[Any]:
    """A Keras layer keeps its seeds itself."""
    return subject.own_noise() if isinstance(subject, TorchSubject) else contextlib.nullcontext()


def gradients_of(
    outputs: list[Any], cotangents: list[Any], sources: Tensors, **options: bool
) -> Tensors:
    """Zeros where nothing depends on a source. Outputs of the wrong shape are left out."""
    pairs = [
        (output, cotangent.to(output.dtype))
        for output, cotangent in zip(outputs, cotangents, strict=False)
        if getattr(output, "requires_grad", False) and output.shape == cotangent.shape
    ]
    found: Any = [None] * len(sources)
    if pairs and sources:
        ys, dys = zip(*pairs, strict=True)
        found = torch.autograd.grad(ys, [*sources.values()], dys, allow_unused=True, **options)
    return {
        key: torch.zeros_like(source) if gradient is None else gradient
        for (key, source), gradient in zip(sources.items(), found, strict=True)
    }


def watched(subject: Subject, tensors: Tensors) -> tuple[Tensors, Tensors]:
    """Returns the inputs, with the floats requiring gradients, and all the sources."""
    leaves = {key: tensors[key].detach().requires_grad_() for key in subject.case.keys("float")}
    return tensors | leaves, subject.sources(leaves)


class Torch(Framework):
    name = "torch"
    native_subject = TorchSubject
    refusals = (ValueError, RuntimeError)

    def __init__(self, subject: type[Subject] | None = None) -> None:
        super().__init__(subject)
        self.device = torch.device("cpu")
        self._widening = Widening()

    def existing_device(self, name: str) -> Any:
        kind, _, index = name.lower().partition(":")
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        count = torch.accelerator.device_count() if accelerator else 0
        if kind == "cpu" and index in ("", "0"):
            return torch.device("cpu")
        known = [str(number) for number in range(count)]
        if accelerator and kind in ("gpu", accelerator.type) and (index or "0") in known:
            return torch.device(accelerator.type, int(index or 0))
        seen = ", ".join(["CPU:0", *(f"GPU:{number}" for number in known)])
        raise UsageError(f"--device={name}: PyTorch sees no such device, only {seen}.")

    @contextlib.contextmanager
    def checking(self, device: Any) -> Iterator[None]:
        """The device is not made the default, which would hide a tensor made on the wrong one."""
        self.device = device
        is_cpu = device.type == "cpu"
        current = (
            contextlib.nullcontext() if is_cpu else torch.accelerator.device_index(device.index)
        )
        with current, default_dtype(torch.float32), exact_products(), torch.enable_grad():
            yield

    @contextlib.contextmanager
    def in_float64(self, *, throughout: bool) -> Iterator[None]:
        if not throughout:
            yield
            return
        with self._widening, default_dtype(torch.float64):
            yield

    @contextlib.contextmanager
    def in_float32(self) -> Iterator[None]:
        """Suspends `in_float64`."""
        self._widening.is_on = False
        try:
            with default_dtype(torch.float32):
                yield
        finally:
            self._widening.is_on = True

    def tensor(self, array: Array) -> Any:
        return conversion.from_numpy(array).to(self.device)

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor)

    def array(self, tensor: Any) -> Array:
        return conversion.to_numpy(tensor)

    def forward_and_backward(
        self,
        subject: Subject,
        tensors: Tensors,
        cotangents: list[Any] | None,
        between: Callable[[], Any] | None = None,
    ) -> Tensors:
        with own_noise(subject), torch.set_grad_enabled(cotangents is not None):
            if cotangents is None:
                outputs, masks = subject.apply(tensors, training=subject.case.training)
                return {"outputs": outputs, "masks": masks, "gradients": {}}
            tensors, sources = watched(subject, tensors)
            outputs, masks = subject.apply(tensors, training=subject.case.training)
            if between:
                between()
            gradients = gradients_of(outputs, cotangents, sources)
        return {"outputs": outputs, "masks": masks, "gradients": gradients}

    def penalty_gradients(self, subject: Subject, penalty: Penalty) -> Tensors:
        tensors, sources = watched(subject, subject.tensors())
        distance = torch.zeros((), device=self.device, requires_grad=True)
        pairs = zip(penalty.cotangents, penalty.shifts, strict=True)
        shifted = [self.tensor(c) + distance * self.tensor(s) for c, s in pairs]
        with own_noise(subject):
            outputs, _ = subject.apply(tensors, training=subject.case.training)
            first = gradients_of(outputs, shifted, sources, create_graph=True)
            gradients = [first[key] for key in penalty.inner]
            if _is_marked_once_differentiable(gradients):
                raise CannotRun("Its backward pass is marked `once_differentiable`.")
            if any(g.any() and not g.requires_grad for g in gradients):
                raise Violation(
                    "A gradient has no graph, so a gradient penalty silently leaves it out. Write "
                    "`backward` in differentiable ops, or mark it `@once_differentiable`."
                )
            ways = [*map(self.tensor, penalty.inner.values())]
            return gradients_of(gradients, ways, sources | {COTANGENT: distance})

    def pullback(
        self, function: Scored, sources: Tensors, *, again: bool = False
    ) -> tuple[Any, Callable[[Tensors], Tensors]]:
        leaves = {
            k: x if x.requires_grad else x.detach().requires_grad_() for k, x in sources.items()
        }
        total, rest = function(leaves)
        ones = [torch.ones_like(total)]
        return rest, lambda weights: gradients_of(
            [total], ones, weights | leaves, create_graph=again
        )

    def bytes_kept(self, function: Callable[[Any], Any], x: Any) -> int:
        with Storages() as made:
            outputs = function(x.detach().requires_grad_())
        kept = sum(storage.nbytes() for storage in made.alive.values())
        del outputs
        return kept

    def convolves(self, subject: Subject) -> bool:
        with Listing() as called:
            subject.forward_and_backward(subject.tensors(), None)
        return any(map(_TRANSFORMS.search, called.names))

    def names(self) -> dict[str, Any]:
        return {"torch": torch}

    def source(self, subject: Subject, call: Call) -> list[str]:
        place = "" if self.device.type == "cpu" else f", device={str(self.device)!r}"
        # A way of running may name a layout, as in "with inputs transposed".
        layouts = conversion.LAYOUTS | {"expanded": conversion.expanded}
        layout = next((f for words, f in layouts.items() if call.way.endswith(words)), None)

        def tensor(array: Array, dtype: str, role: str) -> str:
            made = f"torch.tensor({snippets.literal(array)}, dtype=torch.{dtype}{place})"
            return f"{layout.__name__}({made})" if layout and role in call.way else made

        names, floats = snippets.identifiers(call.inputs), subject.case.keys("float")
        setup, expression = subject.source(names)
        lines = ["import torch"]
        if layout:
            lines += [textwrap.dedent(inspect.getsource(layout)).replace("x: Any) -> Any", "x)")]
        for key, value in call.inputs.items():
            made = tensor(value, subject.typed(key, value).dtype.name, "inputs")
            watch = ".requires_grad_()" if key in floats and call.cotangents is not None else ""
            lines.append(f"{names[key]} = {made}{watch}")
        if call.way == COMPILED:
            expression = f"torch.compile(lambda: {expression})()"
        if call.cotangents is None:
            return [*lines, *setup, "with torch.no_grad():", f"    print({expression})"]
        dtype = subject.policy.compute_dtype
        incoming = ", ".join(tensor(each, dtype, "gradient") for each in call.cotangents)
        if len(call.cotangents) == 1:
            backward = f"outputs.backward({incoming})"
        else:
            pairs = f"[(y, dy) for y, dy in zip(outputs, [{incoming}]) if y.requires_grad]"
            backward = f"torch.autograd.backward(*zip(*{pairs}))"
        shown = [f"{names[key]}.grad" for key in floats]
        shown += ["*(w.grad for w in layer.parameters())"] * bool(subject.variables)
        printed = f"print({', '.join(['outputs', *shown])}, sep='\\n')"
        return [*lines, *setup, f"outputs = {expression}", backward, printed]


def _is_marked_once_differentiable(gradients: list[Any]) -> bool:
    """The mark is a node that raises, which a search for given sources never reaches."""
    waiting, seen = [gradient.grad_fn for gradient in gradients], set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            if node.name() == "torch::autograd::Error":
                return True
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return False
