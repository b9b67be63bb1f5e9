"""Compiles for a CPU without optimizing, which takes a tenth of the time.

A check runs most programs once, and JAX compiles even a single op for each new shape.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
from jax._src import compiler, config  # No public setting reaches the programs of single ops.
from jax._src.interpreters import mlir

_OPTIONS = {
    "xla_backend_optimization_level": 0,
    "xla_cpu_use_fusion_emitters": False,
    "xla_cpu_parallel_codegen_split_count": 1,
}
_PROGRAMS_IN_A_CONTEXT = 200  # It keeps their constants.
_usual_options, _new_context = compiler.get_compile_options, mlir.make_ir_context


@functools.cache
def _known_options() -> dict[str, Any]:
    """XLA's options come and go, and it refuses one that it does not know."""
    known = {}
    for name, value in _OPTIONS.items():
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            jax.jit(abs).lower(0).compile({name: value})
            known[name] = value
    return known


def _shared_contexts() -> Iterator[Any]:
    """JAX makes an MLIR context for each program, which takes longer than compiling a small one."""
    fresh = iter(_new_context, None)  # No generator: two threads may ask at once.
    return itertools.chain.from_iterable(
        map(itertools.repeat, fresh, itertools.repeat(_PROGRAMS_IN_A_CONTEXT))
    )


@contextlib.contextmanager
def in_haste(is_so: bool) -> Iterator[None]:
    """Inside, programs are compiled in haste, or else as a user's would be."""
    known = _known_options() if is_so else {}

    def options(*args: Any, env_options_overrides: Any = None, **kwargs: Any) -> Any:
        chosen = known | dict(env_options_overrides or {})
        return _usual_options(*args, env_options_overrides=chosen, **kwargs)

    context = _shared_contexts().__next__ if is_so else _new_context
    with (
        mock.patch.object(compiler, "get_compile_options", options),
        mock.patch.object(mlir, "make_ir_context", context),
        config.traceback_in_locations_limit(0),
    ):
        yield
