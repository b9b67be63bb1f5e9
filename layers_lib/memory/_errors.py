"""The reasons for refusing a block."""

from collections.abc import Collection


def refusal(fault: str, fix: str) -> ValueError:
    """Returns the error for a block that cannot be run again with the same result."""
    return ValueError(f"The wrapped `fn` or `layer` cannot be recomputed: it {fault}. {fix}")


def changed_between_passes(difference: str) -> ValueError:
    """Returns the error for a block whose replay did not do what its first pass did."""
    return refusal(
        f"did something else when it ran again for the gradient (it {difference})",
        "It depends on Python state that has changed, such as a rebound closure, a cache, "
        "`np.random` or `trainable`. Pass tensors that change as arguments. (Forward-mode "
        "differentiation is not supported.)",
    )


def side_effects(op_types: Collection[str]) -> ValueError:
    """Returns the error for a block that runs stateful ops."""
    names = ", ".join(sorted(op_types))
    if any(word in names for word in ("Random", "Rng", "Normal", "Multinomial")):
        fix = "Draw from `keras.random` with a `keras.random.SeedGenerator`, not from `tf.random`."
    elif "Assign" in names or "Scatter" in names:
        fix = "Keep state in a `keras.Variable`, and assign it outside any inner `tf.function`."
    else:
        fix = "Move it out of the block."
    return refusal(f"runs the stateful op {names}", fix)
