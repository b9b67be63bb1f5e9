"""The process that holds a compiler. It runs as a script, and imports nothing of the judge.

It reads pickled HLO modules, and answers each with the compiler's figures or its refusal. Parts
of the JAX interface used here are private, which is why the extras pin its version.
"""

import ctypes
import os
import pickle
import signal
import sys
from collections.abc import Callable
from typing import Any

_NEW_NETWORK, _NEW_USER = 0x40000000, 0x10000000  # Flags of Linux's `unshare`.
_SET_PARENT_DEATH_SIGNAL = 1

# NVIDIA's figures for the H100 SXM5, in the form of XLA's `GpuTargetConfigProto`.
_H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 }
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  device_memory_size: 85000000000  memory_bandwidth: 3350000000000  l2_cache_size: 52428800
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
}
"""


def _leave_the_network() -> bool:
    """Enters an empty network namespace, where the system allows that."""
    if sys.platform != "linux":
        return False
    unshare = ctypes.CDLL(None).unshare
    return bool(unshare(_NEW_NETWORK) == 0 or unshare(_NEW_USER | _NEW_NETWORK) == 0)


def _end_with_the_parent() -> None:
    """The parent keeps the time limit, and may itself be killed."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)


def _generic_cost(hlo: bytes, program: Any) -> dict[str, float]:
    """With no GPU, its compiler gives no cost, so XLA's generic analysis reads its output."""
    import jax
    from jax._src.lib import _jax, xla_client

    before = xla_client.XlaComputation(hlo).as_hlo_module()
    source, fused = (
        _jax.hlo_module_cost_analysis(jax.devices("cpu")[0].client, module)
        for module in (before, program.hlo_modules()[0])
    )
    # After compilation, products are calls of libraries, whose arithmetic the analysis cannot see.
    return {"flops": source.get("flops", 0), "bytes accessed": fused.get("bytes accessed", 0)}


def _compiler(kind: str) -> Callable[[bytes], dict[str, int]]:
    import numpy as np
    from jax._src import compiler
    from jax._src.interpreters import mlir
    from jax._src.lib import xla_client
    from jax._src.lib.mlir import ir
    from jax.experimental import topologies
    from jax.extend.mlir import hlo_to_stablehlo

    if kind == "tpu":
        topology = topologies.get_topology_desc("v5e:2x2", "tpu")
    else:
        topology = topologies.get_topology_desc(
            "h100", "cuda", target_config=_H100, topology="1x1x1"
        )
    device = topology.devices[0]

    def compile_module(hlo: bytes) -> dict[str, int]:
        options = compiler.get_compile_options(1, 1, np.array([[device]]), backend=device.client)
        with mlir.make_ir_context():
            module = ir.Module.parse(hlo_to_stablehlo(hlo))
            program = device.client.compile(module, xla_client.DeviceList((device,)), options)
        memory = program.get_compiled_memory_stats()
        cost = program.cost_analysis() if kind == "tpu" else _generic_cost(hlo, program)
        given = memory.argument_size_in_bytes + memory.output_size_in_bytes
        return {
            "memory_bytes": given - memory.alias_size_in_bytes + memory.temp_size_in_bytes,
            "scratch_bytes": memory.temp_size_in_bytes,
            "bytes_accessed": int(cost.get("bytes accessed", 0)),
            "flops": int(cost.get("flops", 0)),
        }

    return compile_module


def main(kind: str) -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # A compiler that prints must not garble the answers.

    def answer(message: Any) -> None:
        pickle.dump(message, answers)
        answers.flush()

    is_isolated = _leave_the_network()  # First: it must precede every thread.
    _end_with_the_parent()
    compile_module = _compiler(kind)
    answer(is_isolated)
    while True:
        try:
            hlo = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        try:
            answer(compile_module(hlo))
        except Exception as error:
            answer(f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    main(sys.argv[1])
