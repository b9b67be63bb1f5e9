"""The arguments that the function and the layer of dot-product attention share."""

from collections.abc import Sequence
from typing import Any

from keras import ops

from layers_lib._core.arguments import boolean, real_number, whole_number
from layers_lib._core.dtypes import dtype_of, is_float, is_integer
from layers_lib._core.shapes import can_be_equal, shape_of, with_checked_shape
from layers_lib._core.tensors import as_tensor, nan_unless, passed
from layers_lib.attention._averaging import Rule

_WIDEST_WINDOW = 2**30  # Places are int32.


def checked_rule(causal: Any, window: Any, soft_cap: Any) -> Rule:
    if window is not None:
        window = whole_number("window", window, minimum=1, maximum=_WIDEST_WINDOW)
    if soft_cap is not None and real_number("soft_cap", soft_cap) <= 0:
        raise ValueError(f"`soft_cap` must be above 0, or None. Received: soft_cap={soft_cap!r}")
    return Rule(boolean("causal", causal), window, soft_cap and float(soft_cap))


def checked_plane(name: str, plane: Any, query: Any, key: Any) -> Any:
    """Returns a mask or a bias that broadcasts to the scores."""
    (batch, queries, heads, _), shape = shape_of(query), shape_of(plane)
    scores = batch, heads, queries, shape_of(key)[1]
    if shape is None or not can_be_equal([None if n == 1 else n for n in shape], scores):
        raise ValueError(
            f"`{name}` must have four axes that broadcast to [batch, heads, queries, keys], "
            f"{scores}. Give it a size of 1 where it does not vary, as in `{name}[:, None]` for "
            f"the heads. Received: {name} of shape {shape}"
        )
    return plane


def mask_plane(mask: Any, query: Any, key: Any) -> Any:
    mask = as_tensor(mask)
    if is_float(mask):
        raise ValueError(
            "`attention_mask` must be booleans or integers, true where a query may see a key. For "
            f"a mask of 0 and -inf, pass `mask == 0`. Received: attention_mask of {dtype_of(mask)}"
        )
    return checked_plane("attention_mask", ops.cast(mask, "bool"), query, key)


def checked_segments(segments: Any, query: Any, key: Any) -> Any:
    segments, steps = as_tensor(segments), shape_of(query)[:2]
    fits = all(can_be_equal(shape_of(segments), shape_of(x)[:2]) for x in (query, key))
    if not (is_integer(segments) and fits and can_be_equal(steps, shape_of(key)[:2])):
        raise ValueError(
            f"`segments` must be integers of shape {steps}, with as many keys as queries. "
            f"Received: segments of shape {shape_of(segments)} in {dtype_of(segments)}, and "
            f"{shape_of(key)[1]} keys"
        )
    return with_checked_shape(segments, [None, None])


def unless_misfit(outputs: Any, key: Any, planes: Sequence[Any]) -> Any:
    """Checks sizes that are known only at run time. Padding to whole tiles would hide a misfit."""
    wanted = ops.shape(outputs)[1], ops.shape(key)[1]
    pairs = [pair for plane in planes for pair in zip(ops.shape(plane)[2:], wanted, strict=True)]
    late = [(n, due) for n, due in pairs if ops.is_tensor(n) or (n != 1 and ops.is_tensor(due))]
    if not late:
        return outputs
    fits = ops.all(ops.stack([ops.equal(n, 1) | ops.equal(n, due) for n, due in late]))
    message = "A mask, `bias` or `segments` does not have the number of queries or of keys."
    return nan_unless(passed(fits, message), outputs)
