"""Shapes as tuples, in which a size that is known only at run time is `None`."""

from collections.abc import Sequence
from typing import Any

from keras import ops

from layers_lib._backends import specialized

Shape = tuple[int | None, ...]


def shape_of(x: Any) -> Any:
    """Returns the `Shape` of a tensor, or `None` if even its rank is unknown."""
    if getattr(x.shape, "rank", 0) is None:
        return None
    return tuple(size if isinstance(size, int) else None for size in x.shape)


def is_shape(value: Any) -> bool:
    """Whether `value` is a list, a tuple or TensorFlow's kind of shape."""
    return isinstance(value, list | tuple) or hasattr(value, "as_list")


def is_list_of_shapes(shapes: Any) -> bool:
    """Whether a layer was given a list of tensors, going by what Keras passes to `build`."""
    return isinstance(shapes, list | tuple) and all(map(is_shape, shapes))


def can_be_equal(first: Any, second: Any) -> bool:
    """Whether two shapes agree wherever both are known."""
    if first is None or second is None:
        return True
    pairs = zip(first, second, strict=False)
    known = ((a, b) for a, b in pairs if isinstance(a, int) and isinstance(b, int))
    return len(first) == len(second) and all(a == b for a, b in known)


def merged_shape(*shapes: Any) -> Shape:
    """Returns all that is known of shapes that can be equal."""
    columns = zip(*shapes, strict=True)
    return tuple(next((n for n in sizes if isinstance(n, int)), None) for sizes in columns)


@specialized("tensors")
def with_shape(x: Any, shape: Any) -> Any:
    """Tells a traced program of sizes that it cannot work out."""
    return x


@specialized("tensors")
def with_checked_shape(x: Any, shape: Any) -> Any:
    """Like `with_shape`, for sizes that the caller could not check while tracing."""
    return x


@specialized("tensors")
def sizes_agree(sizes: Sequence[Any], others: Sequence[Any], message: str) -> Any:
    """Checks at run time, as `passed` does, parts of `ops.shape`s that can be equal."""
    return True


@specialized("tensors")
def sizes_of(x: Any) -> Any:
    """Like `ops.shape`, and for a tensor of unknown rank too."""
    return ops.shape(x)


def is_batch_shape(shape: Any) -> bool:
    """Whether `shape` is that of one tensor, with at least one axis."""
    return is_shape(shape) and len(shape) > 0 and not any(map(is_shape, shape))


def is_among(axis: int, axes: Sequence[int]) -> bool:
    """Under `torch.compile`, `in` is silently false for a number that it has made symbolic."""
    return any(axis == each for each in axes)


def lesser(a: Any, b: Any) -> Any:
    """The smaller of two sizes, as a number if both are."""
    return ops.minimum(a, b) if ops.is_tensor(a) or ops.is_tensor(b) else min(a, b)


def greater(a: Any, b: Any) -> Any:
    return ops.maximum(a, b) if ops.is_tensor(a) or ops.is_tensor(b) else max(a, b)


def is_unknowable(*sizes: Any) -> bool:
    """Whether any size is a symbol of JAX's, as when Keras infers shapes. It has no value yet."""
    return not all(isinstance(size, int) or ops.is_tensor(size) for size in sizes)
