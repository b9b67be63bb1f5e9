"""The library's specs name no framework, and triggers are real code."""

import ast
import inspect
import re
import typing
from pathlib import Path

import keras
import pytest

import layers_lib as ll
import layers_specs
from layers_conform import Adapter
from layers_conform.comparing.triggers import describe
from layers_conform.errors import SpecError
from layers_conform.frameworks.keras.kit import KerasKit
from layers_conform.frameworks.tensorflow.kit import TensorFlowKit
from layers_conform.reading.catalogue import is_spec, load_specs
from layers_specs._declare.kit import SituationName, Situations

FRAMEWORK = re.compile(r"\b(tf|tensorflow|(py)?torch|jax|jnp)\b", re.IGNORECASE)
TRIGGERS = [
    (name, trigger)
    for name, spec in load_specs().items()
    for _, trigger in (*spec.triggers(), *spec.accepted())
]


def test_no_trigger_is_a_string():
    assert [(name, trigger) for name, trigger in TRIGGERS if isinstance(trigger, str)] == []


def test_no_string_names_a_framework():
    """Docstrings are strings too, so this covers their examples."""
    found = [
        f"{path}:{node.lineno}"
        for path in Path(layers_specs.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Constant) and FRAMEWORK.search(str(node.value))
    ]
    assert found == []


def test_no_trigger_runs_a_reference_by_mistake():
    """One that forgets to ask for `Conv` finds the spec of that name in its module."""
    functions = [trigger for _, trigger in TRIGGERS if inspect.isfunction(trigger)]
    mistaken = [
        f for f in functions if any(map(is_spec, inspect.getclosurevars(f).globals.values()))
    ]
    assert [describe(function) for function in mistaken] == []


def test_every_situation_is_used_and_tensorflow_has_it():
    names = {trigger.name for _, trigger in TRIGGERS if isinstance(trigger, Situations)}
    assert names == set(typing.get_args(SituationName))
    assert all(TensorFlowKit().situations(name) for name in names)


def test_a_function_catches_a_wrong_target_and_is_shown(judge):
    def rounds_up(filters, kernel_size, **options):
        return ll.Conv(filters or 1, kernel_size, **options)

    result = judge("Conv", "raises", rounds_up)
    assert (result.status, result.message) == ("failed", "It raises no ValueError.")
    source, file, line = re.fullmatch(r"(.*)\nAt (.*):(\d+)\.", result.case).groups()
    assert source == "lambda Conv: Conv(0, 3)"
    assert source in Path(file).read_text("utf-8").splitlines()[int(line) - 1]


def test_a_situation_catches_a_wrong_target_and_is_shown(judge):
    def keeps_everything(fn):
        ll.recompute_grad(fn)
        return fn

    result = judge("recompute_grad", "raises", keeps_everything)
    assert result.status == "failed"
    assert "tf.nn.dropout(x, 0.5)" in result.case


def test_each_lambda_on_a_line_is_shown_with_its_values():
    size = 3
    first, second = lambda target: target(1), lambda target: lambda x: target(size)
    assert describe(first).startswith("lambda target: target(1)\n")
    assert describe(second).startswith("lambda target: lambda x: target(size) [with size=3]\n")
    assert describe(second(abs)).startswith("lambda x: target(size) [with size=3, target=")


SPEC = '''
import numpy as np

from layers_specs import spec


def shifted(target):
    return target(np.ones(2), offset=-1)


@spec(utility=True, raises={{"is negative": {raises}}}, accepts={{"is negative": {accepts}}})
def scale(x, factor=1.0, offset=0.0):
    """Scales and shifts.

    Args:
        x: Anything.
        factor: A number.
        offset: A number.

    Raises:
        ValueError: If `factor` or `offset` is negative.
    """
'''
STRINGS = ("'scale(tf.ones(2), factor=-1)'", "['scale(keras.ops.ones(2), factor=0)']")
FUNCTIONS = (
    "lambda scale, kit: scale(kit.ops.ones(2), factor=-1)",
    "[lambda target, kit: kit.traced(lambda x: target(x, factor=0), [None])(np.ones(2, 'f'))]",
)


def refusing(is_bad):
    def scale(x, factor=1.0):
        if is_bad(factor):
            raise ValueError("Bad `factor`.")
        return x * factor

    return scale


RIGHT = refusing(lambda factor: factor < 0)


@pytest.fixture
def judge_own(judge, tmp_path):
    def run(target, raises, accepts="[]"):
        path = tmp_path / f"specs_{tmp_path.name}.py"
        path.write_text(SPEC.format(raises=raises, accepts=accepts), "utf-8")
        return judge("scale", "raises", target, spec_path=str(path))

    return run


@pytest.mark.parametrize("triggers", [STRINGS, FUNCTIONS], ids=["strings", "functions"])
@pytest.mark.parametrize(
    ("target", "status", "saying"),
    [
        (RIGHT, "passed", ""),
        (refusing(lambda factor: False), "failed", "It raises no ValueError"),
        (refusing(lambda factor: factor <= 0), "failed", "It refuses what the spec accepts"),
    ],
)
def test_a_users_triggers_are_strings_or_functions(judge_own, triggers, target, status, saying):
    result = judge_own(target, *triggers)
    assert result.status == status
    assert saying in result.message


@pytest.mark.parametrize(
    "trigger",
    [
        "'scale(1.0, offset=-1)'",
        "{'x': 1.0, 'offset': -1}",
        "lambda scale: scale(1.0, offset=-1)",
        "lambda scale: shifted(scale)",
    ],
)
def test_a_trigger_that_uses_an_absent_argument_is_left_out(judge_own, trigger):
    adapter = Adapter(RIGHT, arguments={"offset": None})
    result = judge_own(adapter, f"[{trigger}, {FUNCTIONS[0]}]")
    assert (result.status, result.cases) == ("passed", 1)


def test_a_trigger_that_uses_an_absent_call_argument_is_left_out(judge):
    class Unmasked(ll.LayerNorm):
        def call(self, inputs):
            return super().call(inputs)

    assert judge("LayerNorm", "raises", Unmasked).status == "failed"
    adapter = Adapter(Unmasked, arguments={"mask": None})
    assert judge("LayerNorm", "raises", adapter).status == "passed"


def test_a_trigger_that_needs_a_missing_tool_is_left_out(judge_own, monkeypatch):
    monkeypatch.setattr(TensorFlowKit, "traced", KerasKit.traced)
    result = judge_own(RIGHT, *FUNCTIONS)
    assert (result.status, result.cases) == ("passed", 1)


def test_an_unknown_name_is_not_taken_for_a_refusal(judge_own):
    result = judge_own(RIGHT, "lambda kitt: None")
    assert result.status == "failed"
    assert "A trigger asks for `kitt`. Did you mean kit?" in result.message


def test_what_is_no_trigger_is_an_error_in_the_spec(judge_own):
    with pytest.raises(SpecError, match="Write `raises` as"):
        judge_own(keras.ops.abs, "[-1]")
