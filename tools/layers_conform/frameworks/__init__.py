"""One folder for each framework, the only code that imports it.

A folder has `framework.py`, with its `Framework`, and `checks/`. A file there is the part of the
check of that name which only this framework has. `keras/` is a kind of target, on any of them.
"""

import dataclasses
import functools
import importlib
import importlib.util
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import wrapt

from layers_conform.errors import UsageError

if TYPE_CHECKING:
    from layers_conform.seam.framework import Framework


@dataclasses.dataclass(frozen=True)
class Known:
    """What can be said of a framework without importing it."""

    title: str
    class_name: str
    packages: tuple[str, ...]
    extra: str = ""


KNOWN = {
    "tensorflow": Known("TensorFlow", "TensorFlow", ("tensorflow",)),
    "torch": Known("PyTorch", "Torch", ("torch", "triton"), "torch"),
    "jax": Known("JAX", "Jax", ("jax", "jaxlib", "flax", "equinox"), "jax"),
}


@dataclasses.dataclass(frozen=True)
class Choice:
    """A framework, and whether the target is Keras's. On TensorFlow every target counts as that."""

    name: str
    is_keras: bool

    @property
    def folders(self) -> list[str]:
        return [*["keras"] * self.is_keras, self.name]

    def parts_of(self, check: str) -> list[str]:
        """The modules that have a part of `check` for this choice."""
        here = Path(__file__).parent
        found = [f for f in self.folders if (here / f / "checks" / f"{check}.py").exists()]
        return [f"{__name__}.{folder}.checks.{check}" for folder in found]

    def load(self) -> "Framework":
        require_installed(self.name)
        module = importlib.import_module(f"{__name__}.{self.name}.framework")
        subject = None
        if self.is_keras:
            subject = importlib.import_module(f"{__name__}.keras.subject").KerasSubject
        framework: Framework = getattr(module, KNOWN[self.name].class_name)(subject)
        return framework


@functools.cache
def prepare_for_imports() -> None:
    """Does what must be done before a target's module runs an op."""
    os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")  # Or JAX's libtpu looks for a cloud.
    # Threads that wait for each other by spinning would starve the other processes.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")

    def split_the_cpu(_: object) -> None:
        importlib.import_module(f"{__name__}.tensorflow.environment").request_two_devices()

    wrapt.register_post_import_hook(split_the_cpu, "tensorflow")


def require_installed(name: str) -> None:
    is_barred = name in sys.modules and sys.modules[name] is None
    if is_barred or (name not in sys.modules and importlib.util.find_spec(name) is None):
        raise UsageError(f"{KNOWN[name].title} is not installed. {how_to_install(name)}")


def how_to_install(package: str) -> str:
    """Empty for a package that is no framework's."""
    for known in KNOWN.values():
        if package == known.extra:
            return f"Run `pip install {package}`, or in a clone `pip install '.[{package}]'`."
        if package in known.packages:
            return f"Run `pip install {package}`."
    return ""
