"""Refuses, on import, any Keras backend but TensorFlow."""

import os


def _require_tensorflow(backend: str) -> None:
    if backend != "tensorflow":
        raise ImportError(
            f"layers_lib needs Keras's TensorFlow backend, but {backend!r} is selected: "
            "set KERAS_BACKEND=tensorflow before importing Keras."
        ) from None


def _selected_backend() -> str:
    try:
        import keras
    except ModuleNotFoundError as error:
        # Keras fails to import when the backend selected is not installed.
        if error.name in ("jax", "torch", "openvino"):
            return os.environ.get("KERAS_BACKEND") or error.name
        raise
    return str(keras.backend.backend())


_require_tensorflow(_selected_backend())
