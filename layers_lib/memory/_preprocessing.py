"""Feeds a model as KerasHub's tasks feed themselves: in order, preprocessed a batch at a time.

Their own base class cannot be shared: making an instance of it changes the class of every task.
"""

import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

_unpack = keras.utils.unpack_x_y_sample_weight


class Preprocessing(keras.Model):
    """A subclass has `preprocess_samples(x, y, sample_weight)`."""

    def fit(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        sample_weight: Any = None,
        validation_data: Any = None,
        validation_split: float | None = None,
        **kwargs: Any,
    ) -> Any:
        data = (x, y, sample_weight)
        if validation_split and validation_data is None:
            cut = int(_count(data) * (1 - validation_split))
            data, validation_data = _rows(data, slice(cut)), _rows(data, slice(cut, None))
        if validation_data is not None:
            size = kwargs.pop("validation_batch_size", None) or batch_size
            given = validation_data if isinstance(validation_data, tuple) else (validation_data,)
            kwargs["validation_data"] = self._batches(given, size)
        return super().fit(self._batches(data, batch_size), **kwargs | {"shuffle": False})

    def evaluate(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        sample_weight: Any = None,
        **kwargs: Any,
    ) -> Any:
        if kwargs.get("_use_cached_eval_dataset"):  # It is `fit` that calls.
            return super().evaluate(x, y, batch_size, sample_weight=sample_weight, **kwargs)
        return super().evaluate(self._batches((x, y, sample_weight), batch_size), **kwargs)

    def train_on_batch(
        self, x: Any, y: Any = None, sample_weight: Any = None, **kwargs: Any
    ) -> Any:
        batch = _as_arrays(self.preprocess_samples(x, y, sample_weight))
        return super().train_on_batch(*_unpack(batch), **kwargs)

    def test_on_batch(self, x: Any, y: Any = None, sample_weight: Any = None, **kwargs: Any) -> Any:
        batch = _as_arrays(self.preprocess_samples(x, y, sample_weight))
        return super().test_on_batch(*_unpack(batch), **kwargs)

    def _batches(self, data: Any, batch_size: int | None) -> Any:
        def preprocessed(batch: Any) -> Any:
            return _as_arrays(self.preprocess_samples(*_unpack(batch)))

        x = data[0]
        if not (hasattr(x, "batch") and hasattr(x, "map")):
            return _Batches(data, batch_size or 32, preprocessed)
        if any(part is not None for part in data[1:]):
            raise ValueError("When `x` is a dataset, it must hold any `y` and `sample_weight` too.")
        is_traced = hasattr(x, "element_spec")  # TensorFlow's, and not Grain's.
        return x.map(self.preprocess_samples if is_traced else preprocessed)


class _Batches(keras.utils.PyDataset):
    def __init__(self, data: Any, size: int, preprocess: Callable[[Any], Any]) -> None:
        super().__init__()
        self._data, self._size, self._preprocess = data, size, preprocess

    def __len__(self) -> int:
        return math.ceil(_count(self._data) / self._size)

    def __getitem__(self, index: int) -> Any:
        rows = slice(index * self._size, (index + 1) * self._size)
        return self._preprocess(_rows(self._data, rows))


def _rows(data: Any, rows: slice) -> Any:
    """A list is a column of examples, such as texts."""
    if isinstance(data, dict):
        return {name: _rows(part, rows) for name, part in data.items()}
    if isinstance(data, tuple):
        return tuple(_rows(part, rows) for part in data)
    return None if data is None else data[rows]


def _count(data: Any) -> int:
    while isinstance(data, dict | tuple):
        data = next(iter(data.values() if isinstance(data, dict) else data))
    return len(data)


def _as_arrays(batch: Any) -> Any:
    def array(x: Any) -> Any:
        return keras.ops.convert_to_numpy(x) if keras.ops.is_tensor(x) else np.asarray(x)

    return keras.tree.map_structure(lambda x: None if x is None else array(x), batch)
