"""Runs each benchmark in a process of its own, and keeps its rows with the machine's name."""

import dataclasses
import importlib.metadata
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.figures import results

_MODES = {
    "graph": {"KERAS_BACKEND": "tensorflow", "XLA": "0"},
    "xla": {"KERAS_BACKEND": "tensorflow", "XLA": "1"},
    "jax": {"KERAS_BACKEND": "jax"},
    "torch": {"KERAS_BACKEND": "torch"},
}
_PACKAGES = ("keras", "tensorflow", "jax", "flax", "torch", "transformers")
_HUB = Path("build/hub")  # KerasHub, and the Keras that it needs.


@dataclasses.dataclass(frozen=True)
class Run:
    """A module of `benchmarks` with its flags."""

    command: str
    mode: str = "graph"


def _in_each(modes: str, name: str, module: str, works: str) -> dict[str, Run]:
    command = " --work=".join([module, *works.split()])
    return {f"{name}/{mode}": Run(command, mode) for mode in modes.split()}


_ALL = " ".join(_MODES)
_OWN_MODULES = "overview layer_norm group_norm logistic_loss convolution gradient_monitor"
RUNS = {
    **{module: Run(module) for module in _OWN_MODULES.split()},
    "dropout": Run("memory --report=memory --report=time --suite=mlp"),
    "models": Run("memory --report=memory --suite=resnet50 --suite=transformer"),
    "precision": Run("memory --report=precision"),
    "depth": Run("memory --report=depth --mode=Graph"),
    **_in_each("jax torch", "layers", "backends", "layer_norm rms_norm group_norm logistic_loss"),
    **_in_each(_ALL, "memory", "backends", "blocks reversible"),
    **_in_each(_ALL, "loss", "backends", "chunked_loss"),
    **_in_each(_ALL, "attention", "backends", "attention window long_window experts"),
    **_in_each(_ALL, "long_attention", "backends", "long_attention"),
    **_in_each("graph jax torch", "training", "language_model", "training"),
    **_in_each("graph jax torch", "decoding", "language_model", "decoding"),
    **_in_each("jax", "hub_decoding", "language_model", "hub_decoding"),
    **_in_each("graph", "hub_training", "language_model", "hub_training"),
}


def _setting() -> tuple[dict[str, Any], dict[str, str]]:
    described = Path("/proc/cpuinfo").read_text("utf-8")
    about = dict(re.findall(r"^(.+?)\s*: (.*)$", described, re.MULTILINE))
    machine = {
        # A virtual machine gives one name to several generations.
        "processor": "{model name}, family {cpu family}, model {model}".format_map(about),
        "vectors": [name for name in ("avx2", "avx512f") if name in described.split()],
        "cores": os.cpu_count(),
        "system": platform.system(),
    }
    versions = {package: importlib.metadata.version(package) for package in _PACKAGES}
    for beside in importlib.metadata.distributions(path=[str(_HUB)]):
        if beside.name.startswith("keras"):
            versions[f"{beside.name}, in KerasHub's rows,"] = beside.version
    return machine, dict(sorted(versions.items()))


def measure(runs: Sequence[str]) -> None:
    """Replaces those runs. It drops the others if they had another machine or other versions."""
    setting, found = _setting(), results.stored()
    if (found.machine, found.versions) != setting:
        found = results.Results(*setting, {})
    for name in runs:
        print(f"\n{name}", flush=True)
        found.runs[name] = _rows(RUNS[name], [_HUB] * name.startswith("hub") + [Path("tools")])
        found.store()


def _rows(run: Run, folders: Sequence[Path]) -> Any:
    environment = os.environ | _MODES[run.mode] | {"PYTHONPATH": os.pathsep.join(map(str, folders))}
    with tempfile.NamedTemporaryFile("r") as rows:
        words = f"benchmarks.{run.command}".split()
        command = [sys.executable, "-m", *words, f"--json={rows.name}"]
        subprocess.run(command, env=environment, check=True)
        return json.load(rows, parse_float=lambda text: float(f"{float(text):.4g}"))
