"""Lets a process that has TensorFlow name a function of `pytorch`, without importing that."""

from typing import Any


def call(function: str, *arguments: Any) -> Any:
    from benchmarks.overview import pytorch

    return getattr(pytorch, function)(*arguments)
