"""What makes an example a program: its flags, its output directory, devices and resuming.

An example defines its flags, describes an `Experiment`, and gives that to `carry_out`.
"""

from layers_lib.examples.harness.compiling import compiled
from layers_lib.examples.harness.data import fashion_mnist, find_files, read_text, split
from layers_lib.examples.harness.directory import atomically, claimed, write_json
from layers_lib.examples.harness.program import ExampleError, define_flags, run
from layers_lib.examples.harness.training import Experiment, carry_out, optimizer

__all__ = [
    "ExampleError",
    "Experiment",
    "atomically",
    "carry_out",
    "claimed",
    "compiled",
    "define_flags",
    "fashion_mnist",
    "find_files",
    "optimizer",
    "read_text",
    "run",
    "split",
    "write_json",
]
