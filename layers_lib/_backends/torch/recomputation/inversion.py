"""The saved tensors of reversible blocks, from their outputs."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import torch

from layers_lib._backends.private_keras.lookup import attribute
from layers_lib._backends.torch.recomputation.recording import Recording, kept
from layers_lib._core.replay import one_if_recovered, refusal


@torch.compiler.disable  # The compiler has no saved-tensor hooks.
def reversibly(steps: Sequence[Callable[[Any], Any]], x: Any, tolerance: float) -> Any:
    """Runs `a, b = b, a + step(b)` for each step, and keeps only `x` and the last `a` and `b`."""
    recovery = _Recovery(tolerance)
    a, b = x.chunk(2, -1)
    for index, step in enumerate(steps):
        b = _own(b)
        recovery.recordings.append(Recording(step, (b,), {}))
        refill = functools.partial(recovery.go_back_to, index)
        output, (given,) = recovery.recordings[-1].first_pass((b,), {}, refill)
        if given is not b:
            raise refusal(
                "changes its input in place", "Use an operation that returns a new tensor."
            )
        a, b = b, a + output
    recovery.ends = kept([x, a, b])
    return torch.cat([a, b], -1)


def _own(half: Any) -> Any:
    """Returns `half` in the one layout in which every pass is handed it."""
    is_laid_out = half.is_contiguous() and not half.storage_offset()
    return half if is_laid_out else half.clone(memory_format=torch.contiguous_format)


class _Recovery:
    """Undoes the steps, from the last one back, as their saved tensors are asked for."""

    ends: Callable[[], Sequence[Any]]

    def __init__(self, tolerance: float) -> None:
        self.recordings: list[Recording] = []
        self._tolerance = tolerance
        self._halves: tuple[Any, ...] = ()

    @torch.compiler.disable
    def go_back_to(self, index: int) -> None:
        if self.recordings and not self._halves:
            x, a, b = self.ends()
            self._count = len(self.recordings)
            self._halves, self._first = (a, b), x.chunk(2, -1)
            # Only the first step shows the error, even if its own gradient is not wanted.
            engine = attribute(torch.autograd.Variable, "_execution_engine")
            engine.queue_callback(functools.partial(self.go_back_to, 0))
        while len(self.recordings) > index:
            (a, b), (x1, x2), recording = self._halves, self._first, self.recordings.pop()
            output = recording.replay([_own(a if self.recordings else x2)]).detach()
            self._halves = b - output, a
            if not self.recordings and self._count > 2:  # Or no recovered input was used.
                with keras.device(str(x1.device)):
                    one_if_recovered(self._halves[0] - x1, x1 + output, self._tolerance)


def coarsest_product() -> str:
    """Returns a dtype with as many digits as the device keeps of a float32 product's factors."""
    kind = keras.ops.zeros(()).device.type
    if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
        return str(keras.backend.standardize_dtype(torch.get_autocast_dtype(kind)))
    return "float16" if kind == "cuda" else "float32"  # cuDNN uses TF32 by default.
