"""The spec of a logistic mixture's size."""

from layers_specs import choice, spec


@spec(
    cases={"components": choice(1, 2, 10.0), "channels": choice(1, 2, 3, 7)},
    raises={
        "less than 1": [
            lambda target: target(0, 3),
            lambda target: target(10, 1.5),
            lambda target: target(10, 0),
        ]
    },
)
def mix_logistic_parameter_count(components: int, channels: int) -> int:
    """Returns how many numbers a network must output at each position for a logistic mixture.

    `count = components * (1 + 2 * channels + channels * (channels - 1) / 2)`

    Args:
        components: The number of logistics in the mixture.
        channels: The size of the labels' last axis.

    Returns:
        The size of the last axis of `y_pred`, in either layout.

    Raises:
        ValueError: If `components` or `channels` is less than 1 or not a whole number.

    Examples:
        >>> mix_logistic_parameter_count(10, 3)
        100
        >>> mix_logistic_parameter_count(components=5, channels=1)
        15
        >>> mix_logistic_parameter_count(2, 4)
        30
    """
    return components * (1 + 2 * channels + channels * (channels - 1) // 2)
