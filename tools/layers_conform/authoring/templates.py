"""The specs that `layers-conform new` writes, to be filled in."""

from string import Template

PLACEHOLDER = "TODO"

LAYER = Template('''\
from layers_specs import Layer, Weight, choice, spec


@spec(
    target="$module:$name",
    # TODO: the values of each argument to try.
    cases={"factor": choice(1.0, 0.5, 3.0)},
    # TODO: for each entry of `Raises`, some of its words and arguments that trigger it.
    raises={"`factor` is not positive": {"factor": -1.0}},
)
class $name(Layer):
    """TODO: one line that says what it does, and then the formula.

    `y = factor * gain * x`

    Args:
        factor: TODO: one entry for each field below.

    Call arguments:
        inputs: `Float[batch *positions depth]`.

    Returns:
        `Float[batch *positions depth]`.

    Raises:
        ValueError: If `factor` is not positive.

    Examples:
        >>> $name(factor=2.0)(np.array([[1.0, 3.0]]))
        [[2.000, 6.000]]
    """

    factor: float = 1.0

    def weights(self, input_shape):
        return [Weight("gain", (input_shape[-1],), "ones")]

    def call(self, inputs, weights):
        # TODO: the formula, as plainly as NumPy allows. Every float here is float64.
        return self.factor * weights["gain"] * inputs
''')

FUNCTION = Template('''\
from layers_specs import choice, spec


@spec(
    target="$module:$name",
    # TODO: the values of each argument to try.
    cases={"factor": choice(1.0, 0.5, 3.0)},
    # TODO: for each entry of `Raises`, some of its words and arguments that trigger it.
    raises={"`factor` is not positive": {"factor": -1.0}},
)
def $name(x, *, factor=1.0):
    """TODO: one line that says what it does, and then the formula.

    `y = factor * x`

    Args:
        x: `Float[*batch depth]`.
        factor: TODO: one entry for each argument.

    Returns:
        `Float[*batch depth]`.

    Raises:
        ValueError: If `factor` is not positive.

    Examples:
        >>> $name([[1.0, 3.0]], factor=2.0)
        [[2.000, 6.000]]
    """
    # TODO: the formula, as plainly as NumPy allows. Every float here is float64.
    return factor * x
''')
