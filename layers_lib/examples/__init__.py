"""Example programs: `python -m layers_lib.examples.NAME --help`."""

from layers_lib._backends import backend

if backend.name != "tensorflow":
    raise SystemExit(
        "The examples read their data and share out their steps with TensorFlow. Run them with "
        f"KERAS_BACKEND=tensorflow. Received: {backend.name!r}"
    )
