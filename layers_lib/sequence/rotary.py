"""Rotary positions."""

from collections.abc import Mapping
from typing import Any

from layers_lib._core.shapes import shape_of
from layers_lib._core.symbolic import accepts_keras_tensors
from layers_lib._core.tensors import as_tensor
from layers_lib.sequence._rotation import Rotation, checked_positions


@accepts_keras_tensors
def rotary_embedding(
    x: Any,
    positions: Any = None,
    *,
    base: float = 10000.0,
    layout: str = "halves",
    fraction: float = 1.0,
    scaling: Mapping[str, Any] | None = None,
) -> Any:
    """Turns pairs of features by angles that grow with the position.

    `(a, b) -> (a * cos(t) - b * sin(t), a * sin(t) + b * cos(t))`, where pair `i` of the `width`
    features that turn has `t = position * base ** (-2 * i / width)`.

    The arithmetic is in at least float32, and angles are within 1e-6 at any position that fits 32
    bits, without 64-bit mode.

    Args:
        x: `Float[batch time *heads depth]`. Queries or keys.
        positions: `Int[#batch time]`. By default 0, 1, 2 and so on.
        base: About the longest wavelength, over `2 * pi`. Hugging Face calls it `rope_theta`.
        layout: `"halves"` pairs feature `i` with `i + width / 2`, as Hugging Face's Llama does.
            `"interleaved"` pairs `2 * i` with `2 * i + 1`, as the paper and GPT-J do.
        fraction: Only the first `width = int(fraction * depth)` features turn.
        scaling: Stretches the context, given as in a Hugging Face config. `rope_type` is
            `"linear"`, with a `factor` that divides every frequency; `"llama3"`, with also
            `low_freq_factor`, `high_freq_factor` and `original_max_position_embeddings`; or
            `"yarn"`, with `factor` and that last key. YaRN also lengthens the turned features, and
            may have `beta_fast`, `beta_slow`, `truncate`, and `attention_factor` or both `mscale`
            and `mscale_all_dim`.

    Returns:
        `Float[batch time *heads depth]`, in the dtype of `x`.

    Raises:
        ValueError: If `base`, `layout` or `fraction` is out of range.
        ValueError: If `scaling` has a key that it does not use, lacks one or has a bad value.
        ValueError: If `x` has too few axes, or `fraction` of its depth is not a known even number.
        ValueError: If `positions` is not integers with the batch and the steps of `x`.

    Examples:
        >>> rotary_embedding([[[1.0, 0.0, 0.0, 0.0]]], [[1]])
        [[[0.540, 0.000, 0.841, 0.000]]]
        >>> rotary_embedding([[[1.0, 0.0, 0.0, 0.0]]], [[1]], layout="interleaved")
        [[[0.540, 0.841, 0.000, 0.000]]]

    References:
        Su et al., 2021, "RoFormer", arXiv:2104.09864. Chen et al., 2023, "Extending Context Window
        of Large Language Models via Positional Interpolation", arXiv:2306.15595. Peng et al., 2023,
        "YaRN", arXiv:2309.00071. Grattafiori et al., 2024, "The Llama 3 Herd of Models",
        arXiv:2407.21783.
    """
    rotation, x = Rotation(base, layout, fraction, scaling), as_tensor(x)
    if len(shape_of(x) or ()) < 3:
        raise ValueError(
            "`x` must be [batch, time, heads, depth], or have no axis of heads. "
            f"Received: x of shape {shape_of(x)}"
        )
    return rotation.turned([x], None if positions is None else checked_positions(positions, x))[0]
