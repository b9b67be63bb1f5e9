"""The head's updates that a compiler would do in place by itself."""

from collections.abc import Callable
from typing import Any


def tokens_at_a_time(plain: Callable[[int], int], depth: int) -> int:
    """With no copies there is room for more, and each chunk's eager ops have a fixed cost."""
    return 2 * plain(depth)


def added_at(matrix: Any, rows: Any, columns: Any, values: Any) -> Any:
    return matrix.index_put_((rows, columns), values, accumulate=True)


def plus_product(total: Any, a: Any, b: Any, transpose_a: bool = False) -> Any:
    return total.addmm_(a.T if transpose_a else a, b)
