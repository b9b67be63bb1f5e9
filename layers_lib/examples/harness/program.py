"""The common flags, and errors of one line."""

import importlib.util
import math
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

import keras
from absl import app, flags

flags.disclaim_key_flags()  # So that `--help` shows them as the example's own.

_PACKAGES = {"PIL": "pillow"}


class ExampleError(Exception):
    """A problem that the user can fix. The message names the cause and the fix."""


def define_flags(
    *, epochs: int, batch_size: int, learning_rate: float, train_examples: int | None = None
) -> None:
    """Defines the flags that every example has, with its own defaults."""
    flags.DEFINE_string("output_dir", None, "Required. Where results go. Give it again to resume.")
    flags.DEFINE_integer(
        "seed", 0, "Seeds the weights, the data order and the noise.", 0, 2**31 - 1
    )
    flags.DEFINE_integer("epochs", epochs, "Passes over the training examples.", 1)
    flags.DEFINE_integer("train_examples", train_examples, "The most examples in an epoch.", 1)
    flags.DEFINE_integer("batch_size", batch_size, "Examples in a step, over all replicas.", 1)
    flags.DEFINE_float("learning_rate", learning_rate, "The peak of the schedule.")
    flags.register_validator("learning_rate", lambda x: 0 < x < math.inf, "must be positive")
    flags.DEFINE_enum(
        "strategy",
        "default",
        ["default", "mirrored", "multi-worker", "tpu"],
        "One device, all local ones, the cluster in TF_CONFIG, or a TPU.",
        case_sensitive=False,
    )
    flags.DEFINE_string(
        "tpu", None, "For --strategy=tpu on TensorFlow: grpc://HOST:PORT, or local."
    )
    # Given a TPU's name instead, TensorFlow would ask a cloud's metadata server where it is.
    flags.register_validator(
        "tpu",
        lambda x: not x or x == "local" or x.startswith("grpc://"),
        "must be grpc://HOST:PORT, or local on a TPU's own machine",
    )


def run(main: Callable[[], None], *, needs: Sequence[str] = ()) -> None:
    """Parses the flags and calls `main`. Exits with 2 on misuse and 1 on any other failure.

    `needs` are the modules of the extra `examples` that it imports.
    """

    def guarded(_: Sequence[str]) -> None:
        modules = ("filelock", "matplotlib", "tqdm", *needs)
        if missing := [_PACKAGES.get(m, m) for m in modules if not importlib.util.find_spec(m)]:
            _stop(f"This example needs more packages: pip install {' '.join(missing)}", status=1)
        keras.config.set_image_data_format("channels_last")  # As the data are.
        try:
            main()
        except (ExampleError, OSError) as error:
            _stop(str(error), status=1)
        except KeyboardInterrupt:
            _stop("Interrupted. Run the same command to resume.", status=130)

    app.run(guarded, flags_parser=_parse)


def _parse(argv: list[str]) -> list[str]:
    given = flags.FLAGS
    try:
        rest: list[str] = given(argv)
    except flags.Error as error:
        _stop(f"{error} (--help lists the flags)", status=2)
    if len(rest) > 1:
        _stop(f"Unexpected argument {rest[1]!r}. Write flags as --name=value.", status=2)
    if not given.output_dir:
        _stop("Say where the results go, with --output_dir=DIR.", status=2)
    if given.tpu and given.strategy != "tpu":
        _stop(f"--tpu={given.tpu} needs --strategy=tpu.", status=2)
    if given.strategy == "tpu" and not given.tpu and keras.backend.backend() == "tensorflow":
        _stop("For a TPU, set KERAS_BACKEND=jax, or give TensorFlow --tpu=ADDRESS.", status=2)
    return rest


def _stop(message: str, *, status: int) -> NoReturn:
    print("Error:", " ".join(message.splitlines()), file=sys.stderr)
    sys.exit(status)
