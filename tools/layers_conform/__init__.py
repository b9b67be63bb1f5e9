"""The judge: checks any implementation against a docstring spec."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from layers_conform.runner.testing import conformance_test
    from layers_conform.targets import Adapter

__all__ = ["Adapter", "conformance_test"]


def __getattr__(name: str) -> Any:
    """Imports late, so that `layers-conform --help` is immediate."""
    if name == "Adapter":
        from layers_conform.targets import Adapter

        return Adapter
    if name == "conformance_test":
        from layers_conform.runner.testing import conformance_test

        return conformance_test
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
