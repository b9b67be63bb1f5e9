"""What a replay needs beyond a recipe. The modules in `families/` register it, by function."""

import importlib
from pathlib import Path

CALLS, CONVERSIONS, CORRECTIONS = {}, {}, {}


def _registering(table, functions):
    def register(hook):
        for function in functions:
            assert table.setdefault(function, hook) is hook, f"{function} has two hooks."
        return hook

    return register


def calls(*functions):
    """Marks `hook(recipe, **arguments)`, for the recordings that are not of one plain call."""
    return _registering(CALLS, functions)


def converts_weights(*functions):
    """Marks `hook(variables, **arguments)`, which returns the recipe's weights in Keras's order.

    `variables` maps the original's names to tensors, in creation order. The hook uses TensorFlow
    ops, so that gradients find their way back. Without a hook, the order is the original's.
    """
    return _registering(CONVERSIONS, functions)


def corrects(*functions):
    """Marks `hook(variables, **arguments)`, which returns the right outputs of a tagged recording.

    It uses plain TensorFlow ops and nothing of the library, and its gradients are the right ones.
    It returns `None` where the recording is right, and is never asked about an untagged one.
    """
    return _registering(CORRECTIONS, functions)


def load():
    for path in sorted(Path(__file__).with_name("families").glob("*.py")):
        importlib.import_module(f"{__package__}.families.{path.stem}")
