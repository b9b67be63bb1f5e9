"""Every rule reaches the target or the reference, or it is an error in the spec."""

import inspect
import itertools
import string

import plain_layers
import pytest

from layers_conform import Adapter
from layers_conform.errors import SpecError
from layers_conform.reading.catalogue import load_specs
from layers_specs import choice

HEAD = "import numpy as np\nfrom layers_specs import *\n\n@spec($declared)\n"
FUNCTION = '''\
def f(x, factor=1.0, seed=None, **others):
    """Scales.

    Args:
        x: `Float[n]`.
        factor: The factor.
        seed: The seed.
        **others: Unused.

    Returns:
        `Float[_]`.
    """
'''
CLASS = '''\
class f($base):
    """Scales.

    Call arguments:
        y_true: `Float[n]`.
        y_pred: `Float[n]`.
        mask: Passed on.
        factor: The factor.

    Returns:
        `Float[n]`.

    Raises:
        ValueError: If it is bad.
    """

    def call(self, y_true, y_pred, factor$default): ...
'''
LAYER, LOSS, NEEDY = (
    string.Template(CLASS).substitute(base=base, default=default)
    for base, default in [("Layer", "=1"), ("Loss", "=1"), ("Layer", "")]
)
BAD = "raises={'is bad': 'f()'}, "
_numbers = itertools.count()


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)

    def load(definition, declared):
        path = tmp_path / f"ruled_{next(_numbers)}.py"
        path.write_text(string.Template(HEAD).substitute(declared=declared) + definition)
        return load_specs(str(path))["f"]

    return load


DEAD = {
    "training": (FUNCTION, "cases={'training': True}", 6, "Only a layer"),
    "mask of a function": (FUNCTION, "cases={'mask': None}", 6, "no argument or axis"),
    "keywords": (FUNCTION, "cases={'others': 1}", 6, "an argument of its own"),
    "seed": (FUNCTION, "random=True, cases={'seed': 1}", 6, "seeds a random function"),
    "size": (FUNCTION, "cases={'n': 9, 'x': lambda rng: rng.random(2)}", 6, "ask for `shape`"),
    "circle": (FUNCTION, "cases={'a': lambda b: b, 'b': lambda a: a}", 6, "no rule in use"),
    "supplied": (FUNCTION, "cases={'shape': 2, 'x': lambda shape: 0}", 6, "no rule in use"),
    "replaced helper": (
        FUNCTION,
        "cases={'a': 1, 'factor': lambda a: a}, hard={'The factor': Hard({'a': 9, 'factor': 2})}",
        10,
        "no rule in use",
    ),
    "utility": (FUNCTION, "utility=True, cases={'factor': 2}", 6, "has no reference"),
    "mask": (LAYER, BAD + "cases={'mask': lambda shape: 1}", 6, r"`Bool\[batch time\]`"),
    "loss": (LOSS, BAD + "cases={'factor': 2}", 6, "Make it the constructor's"),
    "trigger": (LOSS, "raises={'is bad': {'factor': -1}}", 18, "Make it the constructor's"),
    "utility's trigger": (LAYER, "utility=True, raises={'is bad': {'a': 1}}", 18, "no argument"),
}


@pytest.mark.parametrize(("definition", "declared", "line", "fix"), DEAD.values(), ids=DEAD)
def test_rule_with_no_effect_gets_its_line_and_the_fix(read, definition, declared, line, fix):
    with pytest.raises(SpecError, match=rf"ruled_\d+\.py:{line}: .*has no effect.*{fix}"):
        read(definition, declared)


def test_a_helper_may_serve_a_hard_case_alone(read):
    spec = read(FUNCTION, "cases={'a': 2}, hard={'Scales': Hard({'factor': lambda a: a})}")
    assert [*spec.declared.cases] == ["a"]


def test_a_required_call_argument_needs_a_rule(read):
    with pytest.raises(SpecError, match=r":12: `factor` has no default"):
        read(NEEDY, BAD)


@pytest.mark.parametrize(
    ("spec", "cases", "problem"),
    [
        ("softplus", {"training": False}, "has no effect"),
        ("Conv", {"dept": 3}, "has no effect"),
        ("Conv", {"groups": lambda filter: 1}, "Did you mean filters"),
        ("Conv", {"groups": [1, 2]}, "write choice"),
        ("recompute_grad", {"fn": None}, "has no reference"),
    ],
)
def test_an_adapters_rule_is_held_to_the_same(judge, spec, cases, problem):
    adapter, line = Adapter(abs, cases=cases), inspect.currentframe().f_lineno
    with pytest.raises(SpecError, match=rf"test_rules\.py:{line}: .*{problem}"):
        judge(spec, "signature", adapter)


class Offset(plain_layers.Rotary):
    def call(self, inputs, offset=0):
        return super().call(inputs, offset)


def test_a_call_argument_is_drawn_passed_and_shown(judge):
    renamed = Adapter(Offset, arguments={"start_index": "offset"}, cases={"start_index": choice(3)})
    result = judge("Rotary", "gradients", renamed, profile="quick")
    assert (result.status, result.case.splitlines()[0][:23]) == (
        "passed",
        "Rotary(), start_index=3",
    )
    lacking = Adapter(Offset, arguments={"start_index": None})
    assert judge("Rotary", "reference", lacking, profile="quick").status == "passed"
