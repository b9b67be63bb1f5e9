"""Watches a block's ops: how each tensor was computed, and from which outside tensors."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from layers_lib._backends.private_keras.lookup import Module, attribute, base_class

_dispatch = Module("torch.utils._python_dispatch")
DispatchMode: Any = base_class(_dispatch, "TorchDispatchMode")

_MOST_COPIED_BYTES = 2**18  # Seeds and statistics are smaller, and frozen kernels larger.
_PLAIN = (bool, int, float, complex, str, torch.dtype, torch.device, torch.memory_format)


def storage_of(tensor: Any) -> Any:
    """Returns what stands for a tensor's memory, which its views share."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return tensor.untyped_storage() if is_plain else tensor


def version_of(tensor: Any) -> int:
    """Returns a number that each change in place raises."""
    return 0 if tensor.is_inference() else int(attribute(tensor, "_version"))


def tensors_in(value: Any) -> list[Any]:
    return [leaf for leaf in _leaves(value) if isinstance(leaf, torch.Tensor)]


def _leaves(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return [leaf for each in value for leaf in _leaves(each)]
    return [value]


@functools.cache
def _written_places(op: Any) -> list[tuple[int, str]]:
    parameters = enumerate(attribute(op, "_schema").arguments)
    return [
        (i, each.name) for i, each in parameters if each.alias_info and each.alias_info.is_write
    ]


class Trail(DispatchMode):
    """Gives each tensor a digest of its op, that op's settings and its inputs' digests.

    Attributes:
        outside: A tensor of each storage that the block used and did not make, by its `id`.
        snapshots: `(tensor, its earlier value)` for those that are small or that it changed.
        overwritten: The earlier value of each argument that it changed, by its place.
        generators: `(generator, its earlier state)` for each draw that named one.
    """

    def __init__(self, arguments: Sequence[Any], first: "Trail | None" = None) -> None:
        super().__init__()
        self._first, self._draws = first, 0
        self._contents = WeakIdKeyDictionary()
        self._written: set[tuple[int, Any]] = set()
        self.outside: dict[int, Any] = {}
        self.snapshots: list[tuple[Any, Any]] = []
        self.overwritten: dict[int, Any] = {}
        self.generators: list[tuple[Any, Any]] = []
        self._arguments = [weakref.ref(tensor) for tensor in arguments]
        for place, tensor in enumerate(arguments):
            self._contents.setdefault(storage_of(tensor), hash(("argument", place)))

    def digest(self, tensor: Any) -> int:
        storage = storage_of(tensor)
        contents = self._contents.get(storage)
        if contents is None:
            contents = self._contents[storage] = self._met(tensor, storage)
        return hash((contents, _geometry(tensor)))

    def _met(self, tensor: Any, storage: Any) -> int:
        first = self._first
        if first is None:
            self.outside[id(storage)] = tensor
            is_whole = storage is not tensor and tensor.nbytes == storage.nbytes()
            is_small = is_whole and tensor.is_contiguous() and tensor.nbytes <= _MOST_COPIED_BYTES
            if is_small and not tensor.requires_grad:
                self._snapshot(tensor)
        elif id(storage) not in first.outside and storage in first._contents:
            return int(first._contents[storage])  # The first pass made it, for a cache perhaps.
        return hash(("outside", id(storage)))

    def _snapshot(self, tensor: Any) -> None:
        key = id(storage_of(tensor)), _geometry(tensor)
        if key[0] in self.outside and key not in self._written:
            self._written.add(key)
            self.snapshots.append((tensor, tensor.detach().clone()))

    def _keep_arguments_in(self, storage: Any) -> None:
        for place, reference in enumerate(self._arguments):
            argument = reference()
            if argument is None or place in self.overwritten:
                continue
            if storage_of(argument) is storage:
                self.overwritten[place] = argument.detach().clone()

    def _described(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return self.digest(value)
        if isinstance(value, torch.Generator):
            self.generators.append((value, value.get_state()))
            return _bytes_of(self.generators[-1][1])
        return repr(value) if isinstance(value, _PLAIN) else type(value)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is torch.ops.aten.lift_fresh.default:  # A tensor made of Python or NumPy values.
            self._contents[storage_of(args[0])] = hash(_bytes_of(args[0]))
        used = [self._described(leaf) for leaf in _leaves([args, [*kwargs.values()]])]
        if torch.Tag.nondeterministic_seeded in op.tags and kwargs.get("generator") is None:
            self._draws += 1
            used.append(self._draws)
        places = _written_places(op)
        written = tensors_in([args[i] if i < len(args) else kwargs.get(n) for i, n in places])
        for tensor in written:
            self._snapshot(tensor)
            self._keep_arguments_in(storage_of(tensor))
        result = op(*args, **kwargs)
        digest = hash((op, *kwargs, *used))
        for place, tensor in enumerate(written):
            self._contents[storage_of(tensor)] = hash((digest, "written", place))
        for place, tensor in enumerate(tensors_in(result)):
            self._contents.setdefault(storage_of(tensor), hash((digest, place)))
        return result


def _geometry(tensor: Any) -> tuple[Any, ...]:
    """The strides of an axis of one entry mean nothing, and copies do not keep them."""
    if tensor.layout is not torch.strided:
        return tensor.dtype, tensor.shape
    strides = [step * (size > 1) for size, step in zip(tensor.shape, tensor.stride(), strict=True)]
    return tensor.dtype, tensor.shape, tensor.storage_offset(), *strides


def _bytes_of(tensor: Any) -> bytes:
    if tensor.is_meta:
        return b""
    return bytes(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy())
