"""Compiles for a CPU without optimizing, which takes a tenth of the time.

A check runs most programs once, and JAX compiles even a single op for each new shape.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
from jax._src import compiler  # No public setting reaches the programs of single ops.

_OPTIONS = {
    "xla_backend_optimization_level": 0,
    "xla_cpu_use_fusion_emitters": False,
    "xla_cpu_parallel_codegen_split_count": 1,
}
_usual_options = compiler.get_compile_options


@functools.cache
def _known_options() -> dict[str, Any]:
    """XLA's options come and go, and it refuses one that it does not know."""
    known = {}
    for name, value in _OPTIONS.items():
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            jax.jit(abs).lower(0).compile({name: value})
            known[name] = value
    return known


@contextlib.contextmanager
def in_haste(is_so: bool) -> Iterator[None]:
    """Inside, programs are compiled in haste, or else as a user's would be."""
    known = _known_options() if is_so else {}

    def options(*args: Any, env_options_overrides: Any = None, **kwargs: Any) -> Any:
        chosen = known | dict(env_options_overrides or {})
        return _usual_options(*args, env_options_overrides=chosen, **kwargs)

    with mock.patch.object(compiler, "get_compile_options", options):
        yield
