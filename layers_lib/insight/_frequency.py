"""How often a callback acts."""

from typing import Any

from layers_lib._core.arguments import whole_number


def checked(update_freq: Any) -> int | str:
    """Returns `"epoch"` or a number of steps."""
    if isinstance(update_freq, str) and update_freq.lower() == "epoch":
        return "epoch"
    try:
        return whole_number("update_freq", update_freq, minimum=1)
    except ValueError:
        raise ValueError(
            "`update_freq` must be 'epoch' or a positive whole number of steps. "
            f"Received: update_freq={update_freq!r}"
        ) from None


def passes_a_multiple(before: int, after: int, update_freq: int | str) -> bool:
    """Whether steps `before + 1` to `after` include one to act on. `fit` may take several."""
    return isinstance(update_freq, int) and after // update_freq > before // update_freq


def last_batch(callback: Any, batch: int) -> int:
    """Returns `batch`, or the epoch's last: Keras counts a short last execution as a whole one."""
    steps = (callback.params or {}).get("steps")
    return min(batch, steps - 1) if steps else batch
