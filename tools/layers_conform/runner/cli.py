"""Checks implementations against their docstring specs.

  layers-conform [flags]           check the library, a --target, or the specs at --spec_path
  layers-conform sync [--check]    copy each spec's docstring into its implementation
  layers-conform new NAME          write a spec to fill in or, from a finished one, a skeleton

Exits with 0 on conformance, 1 on failure and 2 on misuse."""

import os
import sys
from typing import NoReturn

from absl import flags

from layers_conform.results import DEFAULT_DEVICE, DEFAULT_TIMEOUT

# Not absl's global set: a target may define flags of the same names.
FLAGS = flags.FlagValues()

flags.DEFINE_list("spec", [], "Specs to check, as names or globs. Default: all.", FLAGS)
flags.DEFINE_list("checks", [], "Checks to run, as names or globs. Default: the profile's.", FLAGS)
flags.DEFINE_enum(
    "profile",
    None,
    ["quick", "full"],
    "How much to check. Default: full with --target or --spec_path, else quick.",
    FLAGS,
)
flags.DEFINE_string("target", None, "What to judge: module:name or file.py:name.", FLAGS)
flags.DEFINE_string("spec_path", None, "A file or package of your own specs.", FLAGS)
flags.DEFINE_enum(
    "framework",
    None,
    ["tensorflow", "torch", "jax"],
    "What the target is written in. Default: what its class or its code shows.",
    FLAGS,
)
flags.DEFINE_string(
    "reference", None, "With no spec, a plain version to hold the target to.", FLAGS
)
flags.DEFINE_string(
    "inputs", None, "With no spec, the inputs: 'x: Float[batch depth], gain: Float[depth]'.", FLAGS
)
flags.DEFINE_string("arguments", None, "With no spec, the target's arguments: 'units=4'.", FLAGS)
flags.DEFINE_bool("forward_only", False, "With no spec: the target has no gradients.", FLAGS)
flags.DEFINE_integer("seed", 0, "Seeds every case.", flag_values=FLAGS)
flags.DEFINE_string(
    "device", DEFAULT_DEVICE, "Where the numerical checks run, such as GPU:0.", FLAGS
)
flags.DEFINE_string("json", None, "Also write the results to this JSON file.", FLAGS)
flags.DEFINE_string("junit", None, "Also write the results to this JUnit XML file.", FLAGS)
flags.DEFINE_string("html", None, "Also write the results to this web page.", FLAGS)
flags.DEFINE_integer("jobs", min(os.cpu_count() or 1, 4), "Processes.", 1, flag_values=FLAGS)
flags.DEFINE_float(
    "timeout", DEFAULT_TIMEOUT, "Seconds after which one check fails.", 1, flag_values=FLAGS
)
flags.DEFINE_bool("check", False, "With sync: write nothing, and fail on a difference.", FLAGS)
flags.DEFINE_bool("help", False, "Show this help.", FLAGS, short_name="h")


def main(argv: list[str]) -> int:
    """Runs the command and returns its exit code."""
    FLAGS.unparse_flags()  # Or a second call in one process would inherit the first one's.
    try:
        words = FLAGS(argv)[1:]
    except flags.Error as error:
        print(f"layers-conform: {error}\nSee layers-conform --help.", file=sys.stderr)
        return 2
    if FLAGS.help:
        print(f"{__doc__}\n\nFlags:\n{FLAGS.get_help().split(':', 1)[1].split('absl.flags')[0]}")
        return 0
    from layers_conform.runner import commands  # Late, so that --help is immediate.

    return commands.dispatch(words, FLAGS)


def run() -> NoReturn:
    sys.exit(main(sys.argv))
