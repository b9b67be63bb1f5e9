"""What the TPU and GPU compilers say of our layers and their peers. Nothing is run."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf
from absl import app, flags

from benchmarks import group_norm, layer_norm, logistic_loss, records, timing
from benchmarks.backends import works
from benchmarks.memory import workloads
from benchmarks.memory.workloads import MIB
from layers_conform.errors import CannotRun
from layers_conform.frameworks.tensorflow import hlo
from layers_conform.frameworks.tensorflow.compilers.process import CHIPS, Compiler, Cost, compiler


def _cross_entropy() -> workloads.Workload:
    work = works.chunked_loss()
    hidden, labels = keras.Variable(work.inputs[0]), tf.constant(work.inputs[1])
    variants = {name: functools.partial(call, hidden) for name, call in work.variants.items()}
    return workloads.Workload({**variants}, [labels], [hidden, *work.variables])


# Larger than on the CPU: a TPU pads the last axis to 128, and keeps small arrays on the chip.
_MEMORY: dict[str, tuple[Callable[[], workloads.Workload], list[str]]] = {
    "24 residual MLP blocks": (
        functools.partial(workloads.mlp, 24, tokens=16384, width=512),
        ["Plain", "Recompute", "RecomputeStack"],
    ),
    "Cross entropy": (_cross_entropy, ["Keras", "ours"]),
}
_TRAFFIC = {"LayerNorm": layer_norm, "GroupNorm": group_norm, "Logistic loss": logistic_loss}
_REPORTS = ["traffic", "memory"]
_TIME_LIMIT = 1800

CHIP = flags.DEFINE_enum("chip", "tpu", list(CHIPS), "The compiler to ask.")
REPORTS = flags.DEFINE_multi_enum("report", _REPORTS, _REPORTS, "What to report.")


def cost(chip: Compiler, step: Callable[..., Any], arguments: Sequence[Any]) -> Cost:
    return chip.compile(hlo.for_device(chip.chip.device_type, step, *arguments), _TIME_LIMIT)


def traffic(chip: Compiler, case: timing.Case, dtype: str) -> list[int]:
    """Returns the bytes that a training step accesses, for the peer and for us."""
    tensors = [tf.constant(x) for x in case.inputs]
    tensors = [tf.cast(x, dtype) if x.dtype.is_floating else x for x in tensors]
    steps = (timing.training_step(side, tensors) for side in (case.peer, case.ours))
    return [cost(chip, *step).bytes_accessed for step in steps]


def _traffic_rows(chip: Compiler) -> Iterator[records.Row]:
    for title, module in _TRAFFIC.items():
        for policy in map(keras.DTypePolicy, ("float32", "mixed_bfloat16")):
            keras.config.set_dtype_policy(policy)
            for case in (case for case in module.cases() if not case.unknown_axes):
                peer, ours = traffic(chip, case, policy.compute_dtype)
                figures = {"peer's MiB accessed": peer / MIB, "ours": ours / MIB}
                figures["ours over the peer's"] = ours / peer
                yield {"work": f"{title}, {case.name}", "policy": policy.name, **figures}
    keras.config.set_dtype_policy("float32")


def _memory_rows(chip: Compiler) -> Iterator[records.Row]:
    for title, (make, names) in _MEMORY.items():
        workload, plain = make(), None
        for name in names:
            found = cost(chip, workload.training_step(name), workload.inputs).memory_bytes
            plain = plain or found
            yield {"work": title, "variant": name, "device MiB": found / MIB, "less": plain / found}


def _rows() -> Iterator[records.Row]:
    try:
        chip = compiler(CHIP.value)
    except CannotRun as reason:
        raise app.UsageError(str(reason)) from None
    for name, rows in zip(_REPORTS, (_traffic_rows, _memory_rows), strict=True):
        if name in REPORTS.value:
            yield from rows(chip)


if __name__ == "__main__":
    timing.run(_rows)
