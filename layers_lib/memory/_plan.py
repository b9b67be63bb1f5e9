"""Chooses which blocks of a stack to recompute, and how often."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from layers_lib._backends import backend
from layers_lib._core.replay import Footprint
from layers_lib._core.replicas import alone
from layers_lib._core.templates import in_isolation

_HOW = ("kept", "recomputed together", "recomputed together, then one by one")


@dataclasses.dataclass(frozen=True)
class Segment:
    """Blocks `start` to `stop - 1`, each of which runs `reruns` more times: 0, 1 or 2."""

    start: int
    stop: int
    reruns: int


@dataclasses.dataclass(frozen=True)
class Plan:
    """How a stack runs. Print it for a table.

    Attributes:
        segments: Consecutive blocks that are treated alike.
        peak_bytes: The estimated peak of activation memory.
        plain_bytes: The same with no recomputation.
    """

    segments: tuple[Segment, ...]
    peak_bytes: int
    plain_bytes: int

    @property
    def reruns(self) -> int:
        """The number of extra forward passes, counted in blocks."""
        return sum((s.stop - s.start) * s.reruns for s in self.segments)

    def __str__(self) -> str:
        lines = [
            f"block {s.start}: {_HOW[s.reruns].replace(' together', '')}"
            if s.stop - s.start == 1
            else f"blocks {s.start}-{s.stop - 1}: {_HOW[s.reruns]}"
            for s in self.segments
        ]
        sizes = f"{_readable(self.peak_bytes)}, against {_readable(self.plain_bytes)} plain"
        return "\n".join([*lines, f"{self.reruns} reruns; estimated peak {sizes}"])


def _readable(size: int) -> str:
    return f"{size / 2**20:.1f} MiB" if size >= 2**20 else f"{size} bytes"


def square_root_segments(count: int) -> list[Segment]:
    """Returns about `sqrt(count)` segments around recomputed blocks.

    A late segment replays beside the inputs of all before it, so they shrink. They stop at half the
    first one's length, since an early segment replays beside the later weights' gradients.
    """
    parts = round(math.sqrt(count * 4 / 3))
    ends = [*itertools.accumulate(2 - index / max(parts - 1, 1) for index in range(parts))]
    bounds = [*itertools.pairwise([0, *(round(count * end / ends[-1]) for end in ends)])]
    segments = [Segment(start, stop, 2 if stop - start > 1 else 1) for start, stop in bounds[:-1]]
    # The backward pass starts with the last segment, so replaying it whole would save nothing.
    return segments + [Segment(index, index + 1, 1) for index in range(*bounds[-1])]


def _candidates(
    footprints: Sequence[Footprint], start: int, reruns: int
) -> Iterator[tuple[Segment, int, int]]:
    """Yields each segment from `start`, the bytes it keeps for later, and its own peak."""
    held = peak = 0
    for stop, block in enumerate(footprints[start:], start + 1):
        peak = max(peak, held + block.peak)
        held += block.inputs if reruns == 2 else block.kept
        if reruns == 0:
            yield Segment(start, stop, 0), held, peak
        else:  # A replay works on a copy of the inputs, and holds the gradient of the outputs.
            kept = footprints[start].inputs
            yield Segment(start, stop, reruns), kept, peak + reruns * (kept + block.inputs)


def evaluate(segments: Sequence[Segment], footprints: Sequence[Footprint]) -> Plan:
    """Returns the plan of these segments, with its estimated memory."""

    def peak_of(segments: Sequence[Segment]) -> int:
        held = highest = 0
        for segment in segments:
            options = _candidates(footprints[: segment.stop], segment.start, segment.reruns)
            *_, (_, kept, peak) = options
            held, highest = held + kept, max(highest, held + peak)
        return highest

    return Plan(tuple(segments), peak_of(segments), peak_of([Segment(0, len(footprints), 0)]))


def cheapest_segments(footprints: Sequence[Footprint], budget: int) -> list[Segment]:
    """Returns the segments with the fewest reruns whose peak is within `budget`."""
    count = len(footprints)
    # least[i, r] is the lowest peak of blocks i onwards, given at most r reruns.
    least = np.full((count + 1, 2 * count + 1), np.inf)
    least[count] = 0
    best = np.empty(least.shape, object)
    for start, reruns in itertools.product(reversed(range(count)), range(3)):
        for segment, kept, peak in _candidates(footprints, start, reruns):
            cost = (segment.stop - start) * reruns
            peaks = np.maximum(peak, kept + least[segment.stop, : least.shape[1] - cost])
            better = peaks < least[start, cost:]
            least[start, cost:][better] = peaks[better]
            best[start, cost:][better] = segment
    if least[0, -1] > budget:
        raise ValueError(
            f"No plan fits `memory_budget`. The least possible is memory_budget="
            f"{int(least[0, -1])} ({_readable(int(least[0, -1]))}); or use a smaller batch. "
            f"Received: memory_budget={budget}"
        )
    segments: list[Segment] = []
    start, left = 0, int(np.argmax(least[0] <= budget))
    while start < count:
        segment = best[start, left]
        start, left = segment.stop, left - (segment.stop - start) * segment.reruns
        if segments and segments[-1].reruns == segment.reruns == 0:
            segment = Segment(segments.pop().start, segment.stop, 0)
        segments.append(segment)
    return segments


def measure(blocks: Sequence[keras.Layer], specs: Any) -> list[Footprint]:
    """Returns the footprint of each block of a stack whose inputs are like these `KerasTensor`s."""
    policy, footprints = keras.config.dtype_policy(), []

    def measure_all(unused: Any) -> Any:
        inputs = specs
        for block in blocks:
            footprint, inputs = backend.recomputation.footprint(block, inputs)
            footprints.append(footprint)
        return unused

    def run() -> None:
        keras.config.set_dtype_policy(policy)
        # As the outermost layers of a call, the blocks would lose the losses they have added.
        keras.layers.Lambda(measure_all, dtype="float32", name="measure")(ops.zeros(()))

    with alone():
        in_isolation(run)
    return footprints
