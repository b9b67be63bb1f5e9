"""Ragged inputs, which only TensorFlow has. A layer works on a dense form of them."""

from collections.abc import Callable, Sequence
from typing import Any

from layers_lib._backends import specialized


@specialized("ragged")
def is_ragged(inputs: Any) -> bool:
    """Whether `inputs` is a ragged tensor, or a list that holds one."""
    return False


@specialized("ragged")
def refuse(inputs: Any, name: str = "`inputs`") -> None:
    """Raises if `inputs` is ragged."""


@specialized("ragged")
def as_dense(
    inputs: Any, mask: Any = None, *, axes: Sequence[int] | None = None, depth: int | None = None
) -> tuple[Any, Any, Callable[[Any], Any]]:
    """Returns dense inputs of the same rank, their mask, and what makes outputs ragged again.

    Dense inputs come back as they are. Ragged ones are padded and masked, unless `axes` allows
    each position to be an example of its own, which needs no padding.

    Args:
        inputs: A tensor, or a list of tensors with the same rows.
        mask: `None`, or a mask with those rows.
        axes: The axes along which the caller mixes values or shares a draw. `None` means any.
        depth: The size of the last axis, if weights fix it.
    """
    return inputs, mask, lambda outputs: outputs


@specialized("ragged")
def in_the_same_rows(x: Any, others: Sequence[Any]) -> Any:
    """Returns `x`, once sure that `others` are cut into rows as it is."""
    return x
