"""What every example is as a program: its common flags, and errors of one line."""

import importlib.util
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import keras
from absl import app, flags

OUTPUT_DIR = flags.DEFINE_string(
    "output_dir", None, "Required. Where results go. Give it again to resume an interrupted run."
)
SEED = flags.DEFINE_integer(
    "seed", 0, "Seeds the weights, the data order and the noise.", 0, upper_bound=2**31 - 1
)
STRATEGY = flags.DEFINE_enum(
    "strategy",
    "default",
    ["default", "mirrored", "multi-worker", "tpu"],
    "One device, all local ones, the cluster in TF_CONFIG, or the TPU at --tpu.",
    case_sensitive=False,
)
TPU = flags.DEFINE_string("tpu", None, "With --strategy=tpu: grpc://HOST:PORT, or local.")

# Each example gives these its own defaults, through `run`.
EPOCHS = flags.DEFINE_integer("epochs", 1, "Passes over the training examples.", lower_bound=1)
BATCH_SIZE = flags.DEFINE_integer("batch_size", 1, "Examples in a step, over all replicas.", 1)
LEARNING_RATE = flags.DEFINE_float("learning_rate", 1e-3, "The peak of the schedule.")
WIDTH = flags.DEFINE_integer("width", 1, "Channels in the first block.", lower_bound=1)
TRAIN_EXAMPLES = flags.DEFINE_integer(
    "train_examples", None, "The most examples in an epoch.", lower_bound=1
)
# Given a TPU's name instead, TensorFlow would ask a cloud's metadata server where it is.
flags.register_validator(
    TPU,
    lambda x: not x or x == "local" or x.startswith("grpc://"),
    "must be grpc://HOST:PORT, or local on a TPU's own machine",
)
flags.register_validator(LEARNING_RATE, lambda x: 0 < x < math.inf, "must be a positive number")

DECIDING = (SEED, EPOCHS, BATCH_SIZE, LEARNING_RATE, WIDTH, TRAIN_EXAMPLES)

_PACKAGES = {"PIL": "pillow"}


class ExampleError(Exception):
    """A problem that the user can fix. The message names the cause and the fix."""


def run(main: Callable[[], None], *, needs: Sequence[str] = (), **defaults: Any) -> None:
    """Parses the flags and calls `main`. Exits with 2 on misuse and 1 on any other failure.

    Args:
        main: The example.
        needs: The modules of the extra `examples` that it imports, besides matplotlib.
        **defaults: Its defaults for the common flags.
    """

    def guarded(_: Sequence[str]) -> None:
        try:
            _require_modules(["matplotlib", *needs])
            keras.config.set_image_data_format("channels_last")  # As the data are.
            main()
        except (ExampleError, OSError) as error:
            _stop(str(error), status=1)
        except KeyboardInterrupt:
            _stop("Interrupted. Run the same command to resume.", status=130)

    for name, value in defaults.items():
        flags.FLAGS.set_default(name, value)
    app.run(guarded, flags_parser=_parse)


def _parse(argv: list[str]) -> list[str]:
    try:
        rest: list[str] = flags.FLAGS(argv)
    except flags.Error as error:
        _stop(f"{error} (--help lists the flags)", status=2)
    if len(rest) > 1:
        _stop(f"Unexpected argument {rest[1]!r}. Write flags as --name=value.", status=2)
    if not OUTPUT_DIR.value:
        _stop("Say where the results go, with --output_dir=DIR.", status=2)
    if (STRATEGY.value == "tpu") != bool(TPU.value):
        _stop("Give --strategy=tpu and --tpu=ADDRESS together, or neither.", status=2)
    return rest


def _require_modules(modules: Sequence[str]) -> None:
    missing = [_PACKAGES.get(m, m) for m in modules if importlib.util.find_spec(m) is None]
    if missing:
        raise ExampleError(f"This example needs more packages: pip install {' '.join(missing)}")


def _stop(message: str, *, status: int) -> NoReturn:
    print("Error:", " ".join(message.splitlines()), file=sys.stderr)
    sys.exit(status)
