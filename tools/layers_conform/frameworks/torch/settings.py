"""PyTorch's process-wide settings, and modes that watch or alter its ops."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch


class Widening(torch.overrides.TorchFunctionMode):
    """Turns each request for float32, such as `x.float()`, into one for float64."""

    def __init__(self) -> None:
        super().__init__()
        self.is_on = True

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        def wide(value: Any) -> Any:
            return torch.float64 if value is torch.float32 and self.is_on else value

        func = torch.Tensor.double if func is torch.Tensor.float and self.is_on else func
        return func(*map(wide, args), **{k: wide(v) for k, v in (kwargs or {}).items()})


class Listing(torch.overrides.TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.names.append(getattr(func, "__name__", ""))
        return func(*args, **(kwargs or {}))


class Storages(torch.overrides.TorchFunctionMode):
    """`alive` has the memory of each result, for as long as anything else holds it."""

    def __init__(self) -> None:
        super().__init__()
        self.alive: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            storage = result.untyped_storage()
            self.alive[id(storage)] = storage
        return result


@contextlib.contextmanager
def default_dtype(dtype: Any) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


@contextlib.contextmanager
def exact_products() -> Iterator[None]:
    """Switches TF32 off. PyTorch has two ways to set it, and refuses a mix of them."""
    backends = torch.backends
    with contextlib.ExitStack() as undo:
        try:
            matmul, cudnn = torch.get_float32_matmul_precision(), backends.cudnn.allow_tf32
        except RuntimeError:  # The target's module has used the newer way.
            for op in (backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul):
                undo.callback(setattr, op, "fp32_precision", op.fp32_precision)
                op.fp32_precision = "ieee"
        else:
            undo.callback(torch.set_float32_matmul_precision, matmul)
            undo.callback(setattr, backends.cudnn, "allow_tf32", cudnn)
            torch.set_float32_matmul_precision("highest")
            backends.cudnn.allow_tf32 = False
        yield
