"""JAX, behind the seam."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from layers_conform.errors import UsageError
from layers_conform.frameworks.jax import passes
from layers_conform.frameworks.jax.haste import in_haste
from layers_conform.frameworks.jax.subject import JaxSubject
from layers_conform.seam import snippets
from layers_conform.seam.framework import COTANGENT, Framework, Penalty, Scored, eager
from layers_conform.seam.subject import Call, Run, Subject, Tensors, Through
from layers_specs import Array

_TRANSFORMS = re.compile(r"\b(conv_general_dilated|fft)\[")


class Jax(Framework):
    name = "jax"
    native_subject = JaxSubject
    compiled: ClassVar = {passes.UNDER_JIT: passes.under_jit}
    drops_assertions = (passes.UNDER_JIT,)
    refusals = (ValueError, TypeError)
    cannot_compile = passes.NOT_TRACEABLE
    forms: ClassVar = {"NumPy arrays": np.array}
    usually_compiles = True
    is_pure = True
    compilers: ClassVar = {passes.UNDER_JIT: jax.jit}

    def existing_device(self, name: str) -> Any:
        kind, _, index = name.upper().replace("CUDA", "GPU").partition(":")
        devices = dict.fromkeys([*jax.devices("cpu"), *jax.devices()])
        known = {f"{device.platform.upper()}:{device.id}": device for device in devices}
        if (wanted := f"{kind}:{index or 0}") not in known:
            raise UsageError(f"--device={name}: JAX sees no such device, only {', '.join(known)}.")
        return known[wanted]

    @contextlib.contextmanager
    def checking(self, device: Any) -> Iterator[None]:
        """64-bit mode stays off, as it is for most users, unless a case is in float64."""
        exact_products = jax.default_matmul_precision("highest")
        quickly = in_haste(device.platform == "cpu")
        with jax.default_device(device), exact_products, jax.enable_x64(False), quickly:
            yield

    def in_float64(self, *, throughout: bool) -> AbstractContextManager[Any]:
        scope: AbstractContextManager[Any] = jax.enable_x64(True)
        return scope

    def tensor(self, array: Array) -> Any:
        return jax.device_put(np.array(array))

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, jax.Array)

    def forward_and_backward(
        self,
        subject: Subject,
        tensors: Tensors,
        cotangents: list[Any] | None,
        between: Callable[[], Any] | None = None,
    ) -> Tensors:
        both = functools.partial(passes.both_passes, subject, between=between)
        return passes.stateful(subject, both)(tensors, cotangents)

    def usual(self, subject: Subject) -> Run:
        is_unseeded = subject.case.spec.declared.random and subject.options.get("seed", 0) is None
        if subject.is_keras and is_unseeded:  # Keras refuses its global generator in a trace.
            return eager(subject)
        both = passes.jitted_if_possible(subject, functools.partial(passes.both_passes, subject))
        return Through(subject, passes.stateful(subject, both))

    def penalty_gradients(self, subject: Any, penalty: Penalty) -> Tensors:
        def differentiate(tree: Any, tensors: Tensors, sources: Tensors, given: Any) -> Any:
            cotangents, shifts, inner = given

            def value(sources: Tensors) -> Any:
                distance = sources.pop(COTANGENT)
                _, gradients, _ = passes.pullback(subject, tree, tensors, sources)
                first = gradients(
                    [c + distance * s for c, s in zip(cotangents, shifts, strict=True)]
                )
                return sum(jnp.sum(first[key] * way) for key, way in inner.items())

            return jax.grad(lambda sources: value(dict(sources)))(sources)

        tensors = subject.tensors()
        sources = subject.sources(tensors) | {COTANGENT: jnp.zeros(())}
        given = jax.tree.map(self.tensor, (penalty.cotangents, penalty.shifts, penalty.inner))
        run = passes.jitted_if_possible(subject, differentiate)
        return dict(run(subject.tree(), tensors, sources, given))

    def pullback(
        self, function: Scored, sources: Tensors, *, again: bool = False
    ) -> tuple[Any, Callable[[Tensors], Tensors]]:
        total, backward, rest = jax.vjp(function, sources, has_aux=True)
        return rest, lambda weights: backward(jnp.ones_like(total))[0]

    def bytes_kept(self, function: Callable[[Any], Any], x: Any) -> int:
        kept = jax.eval_shape(lambda x: jax.tree.leaves(jax.vjp(function, x)[1]), x)
        return sum(each.size * each.dtype.itemsize for each in kept)

    def convolves(self, subject: Any) -> bool:
        with contextlib.suppress(*passes.NOT_TRACEABLE):  # Then it gets no allowance.
            trace = jax.make_jaxpr(lambda x: passes.forward(subject, subject.tree(), x, {})[0])
            return bool(_TRANSFORMS.search(str(trace(subject.tensors()))))
        return False

    def names(self) -> dict[str, Any]:
        return {"jax": jax, "jnp": jnp}

    def source(self, subject: Subject, call: Call) -> list[str]:
        def array(value: Array, dtype: str) -> str:
            return f"jnp.array({snippets.literal(value)}, {dtype!r})"

        names, floats = snippets.identifiers(call.inputs), subject.case.keys("float")
        setup, expression = subject.source(names)
        lines = ["import jax", "import jax.numpy as jnp"]
        if subject.policy.compute_dtype == "float64":
            lines.append('jax.config.update("jax_enable_x64", True)')
        for key, value in call.inputs.items():
            dtype = subject.typed(key, value).dtype.name.replace("int64", "int32")
            lines.append(f"{names[key]} = {array(value, dtype)}")
        listed = ", ".join(names[key] for key in floats)
        is_module = subject.object is not None and not subject.is_keras
        listed += ", layer" * is_module if listed else "layer" * is_module
        function = f"lambda {listed}: {expression}"
        jit, vjp = "jax.jit", "jax.vjp"
        if is_module and any(
            k.__module__.startswith("equinox") for k in type(subject.object).__mro__
        ):
            jit, vjp = "eqx.filter_jit", "eqx.filter_vjp"  # A field may be a function.
            lines.insert(0, "import equinox as eqx")
        function = f"{jit}({function})" if call.way == passes.UNDER_JIT else function
        if call.cotangents is None:
            return [*lines, *setup, f"print(({function})({listed}))"]
        incoming = ", ".join(array(each, "float32") for each in call.cotangents)
        return [
            *lines,
            *setup,
            f"outputs, backward = {vjp}({function}, {listed})",
            f"incoming = iter([{incoming}])",
            "cotangents = jax.tree.map(lambda y: next(incoming).astype(y.dtype), outputs)",
            "print(outputs, backward(cotangents))",
        ]
