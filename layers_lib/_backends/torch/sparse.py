"""Sparse tensors. TensorFlow's file says what each function is for."""

from typing import Any

import torch


def edges_of(support: Any) -> tuple[Any, Any] | None:
    if support.layout is torch.strided:
        return None
    support = support.to_sparse_coo().coalesce()
    return support.indices().T.int(), support.values()


def all_entries(x: Any) -> Any:
    return x.to_dense() if isinstance(x, torch.Tensor) else x
