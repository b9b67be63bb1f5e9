"""What every example is as a program: its common flags, and errors of one line."""

import importlib.util
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

from absl import app, flags

OUTPUT_DIR = flags.DEFINE_string(
    "output_dir", None, "Required. Where results go. Give it again to resume an interrupted run."
)
SEED = flags.DEFINE_integer(
    "seed", 0, "Seeds the weights, the data order and the noise.", 0, upper_bound=2**31 - 1
)


class ExampleError(Exception):
    """A problem that the user can fix. The message names the cause and the fix."""


def run(main: Callable[[], None]) -> None:
    """Parses the flags and calls `main`. Exits with 2 on misuse and 1 on any other failure."""

    def guarded(_: Sequence[str]) -> None:
        try:
            _require_extra()
            main()
        except (ExampleError, OSError) as error:
            _stop(str(error), status=1)
        except KeyboardInterrupt:
            _stop("Interrupted. Run the same command to resume.", status=130)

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
    return rest


def _require_extra() -> None:
    if importlib.util.find_spec("matplotlib") is None:
        raise ExampleError("The examples need matplotlib: pip install matplotlib")


def _stop(message: str, *, status: int) -> NoReturn:
    print("Error:", " ".join(message.splitlines()), file=sys.stderr)
    sys.exit(status)
