"""Specs are read from source, and a malformed one gets its file, its line and the fix."""

import itertools

import pytest

from layers_conform.errors import SpecError, UsageError
from layers_conform.reading.catalogue import load_specs
from layers_conform.reading.examples import Shown, shows
from layers_conform.reading.patterns import leading_pattern

SPEC = '''\
from layers_specs import choice, spec


@spec(cases={"factor": choice(1.0, 2.0)}, raises={"is negative": {"factor": -1.0}})
def scale(x, factor=1.0):
    """Scales `x`, à la Fourier: ×2 or ½.

    `y = factor * x`

    Args:
        x: `Float[*batch depth]`. The values,
            on two lines.
        factor: The factor.

    Returns:
        `Float[*batch depth]`.

    Raises:
        ValueError: If `factor` is negative.

    Examples:
        >>> scale([1.0], 2.0)
        [2.00]
    """
    return factor * x
'''  # noqa: RUF001
LAYER = '''\
from layers_specs import Layer, spec


@spec()
class scale(Layer):
    """Scales.

    Args:
        factor: The factor.
    """

    factor = 1.0
'''
_numbers = itertools.count()


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)

    def load(source):
        path = tmp_path / f"written_{next(_numbers)}.py"
        path.write_bytes(source if isinstance(source, bytes) else source.encode())
        return load_specs(str(path))["scale"]

    return load


def clauses(spec):
    doc = spec.doc
    found = [doc.formula, *(e.clause for e in (*doc.args.values(), doc.returns, *doc.raises))]
    return [(c.line, c.text) for c in (doc.whole, *found, *(e.clause for e in doc.examples))]


def test_each_clause_knows_its_line(read):
    assert [line for line, _ in clauses(read(SPEC))] == [6, 8, 11, 13, 16, 19, 22]


@pytest.mark.parametrize(
    "saved",
    [
        SPEC.replace("\n", "\r\n").encode(),
        SPEC.encode("utf-8-sig"),
        SPEC.replace("\n", "\r\n").encode("utf-8-sig"),
        SPEC.replace("\n", "  \n").encode(),
        SPEC.replace("    ", "\t").encode(),
    ],
    ids=["crlf", "bom", "both", "trailing spaces", "tabs"],
)
def test_reads_the_same_however_it_was_saved(read, saved):
    assert clauses(read(saved))[1:] == clauses(read(SPEC))[1:]
    assert "à la Fourier" in read(saved).doc.whole.text


@pytest.mark.parametrize(
    ("right", "wrong", "line", "fix"),
    [
        ("Args:", "Arguments:", 10, "Unknown section"),
        ("Returns:", "Return:", 15, "Did you mean Returns"),
        ("Returns:", "Returns", 15, "Write 'Returns:'"),
        ("\n\n    Returns:", "\n    Returns:", 14, "blank line before"),
        ("    Examples:", "    Raises:", 21, "appears twice"),
        ("            on two lines", "        on two lines", 12, "indent the lines"),
        ("factor: The", "fator: The", 13, "Did you mean factor"),
        ("        factor: The factor.\n", "", 6, "Describe `factor`"),
        ("x: `Float[*batch depth]`", "x: Float[*batch depth]", 11, "in backticks"),
        ("x: `Float[*batch depth]`", "x: `Float[*batch, depth]`", 11, "not commas"),
        ("x: `Float[*batch depth]`", "x: `Float[*batch *depth]`", 11, "Keep one"),
        ("x: `Float[*batch depth]`", "x: `Flaot[*batch depth]`", 11, "must start with"),
        ("x: `Float[*batch depth]`", "x: `Float[*batch depth`", 11, "Cannot read the shape"),
        ("x: `Float[*batch depth]`", "x: `Float[*batch depth + 1]`", 11, "without spaces"),
        ("x: `Float[*batch depth]`. ", "x: ", 11, "has no default"),
        ("        `Float[*batch depth]`.", "        The result.", 16, "Open 'Returns:'"),
        (', raises={"is negative": {"factor": -1.0}}', "", 19, "Nothing triggers"),
        ('"is negative"', '"is too small"', 6, "must quote exactly one"),
        ('cases={"factor"', 'cases={"factr"', 6, "Did you mean factor"),
        ("choice(1.0, 2.0)", "lambda dept: dept", 6, "Did you mean depth"),
        ("choice(1.0, 2.0)", "[1.0, 2.0]", 6, "write choice"),
        ('{"factor": choice(1.0, 2.0)}', '["factor"]', 6, "Write `cases` as"),
        ("@spec(", "@spec(hard={'Scales': {'factor': 9}}, ", 6, "Hard"),
        ("@spec(", "@spec(bounded=['y'], ", 6, "`bounded` must list"),
        ("@spec(", "@spec(target='module.scale', ", 6, "'module:name'"),
        (">>> scale(", "scale(", 22, "with '>>> '"),
        ("[2.00]", "array([2.])", 22, "Python literal"),
        (">>> scale([1.0], 2.0)", ">>> scale([1.0, 2.0)", 22, "not Python"),
        ("@spec(", "@spec(ensures={'never negative': abs}, ", 6, "Quote its exact words"),
        ("@spec(", "@spec(exceptions={'litert': ''}, ", 6, "Give the reason"),
        ("def scale(x, factor=1.0):", "def scale(x, factor=1.0)", 5, "must be Python"),
    ],
)
def test_malformed_spec_gets_its_line_and_the_fix(read, right, wrong, line, fix):
    assert right in SPEC
    with pytest.raises(SpecError, match=rf"written_\d+\.py:{line}: .*{fix}"):
        read(SPEC.replace(right, wrong))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("x = 1\n", "No spec in"),
        (
            SPEC.replace("@spec(", "@spec(case={}, "),
            r"\.py:4: .*unexpected keyword.*keywords: cases",
        ),
        (SPEC.replace("@spec(", "@spec  # "), r"\.py:4: .*with brackets"),
        (LAYER, r"\.py:\d+: .*Give the field a type"),
        (LAYER.replace("(Layer)", ""), r"\.py:\d+: Subclass `Layer`"),
        (SPEC.encode("utf-16"), "saved as UTF-8"),
        (SPEC.encode("cp1252"), "saved as UTF-8"),
    ],
    ids=["no spec", "bad keyword", "no brackets", "untyped field", "no base", "utf-16", "cp1252"],
)
def test_unusable_file_is_named(read, source, message):
    with pytest.raises(UsageError, match=message):
        read(source)


def test_specs_load_from_a_package_with_relative_imports(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    package = tmp_path / "my_specs"
    (package / "inner").mkdir(parents=True)
    (package / "__init__.py").write_text("UNIT = 1\n")
    (package / "inner" / "__init__.py").touch()
    (package / "inner" / "scaling.py").write_text(f"from .. import UNIT\n{SPEC}", "utf-8")
    assert list(load_specs(str(package))) == list(load_specs("my_specs")) == ["scale"]


def test_file_named_like_a_loaded_module_is_refused(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "numpy.py").write_text(SPEC, "utf-8")
    with pytest.raises(UsageError, match="Rename"):
        load_specs(str(tmp_path / "numpy.py"))


@pytest.mark.parametrize(
    ("pattern", "shape", "fits"),
    [
        ("Float[*batch depth]", (2, 3, 4), True),
        ("Float[*batch depth]", (2, 3), False),
        ("Float[n n]", (3, 3), True),
        ("Float[n n]", (3, 2), False),
        ("Float[... 2*depth+1]", (9,), True),
        ("Float[_ {depth} rows=3]", (7, 4, 3), True),
        ("Float[#depth]", (1,), True),
        ("Float[#depth]", (2,), False),
        ("Float[]", (1,), False),
    ],
)
def test_patterns_match_shapes(pattern, shape, fits):
    assert leading_pattern(f"`{pattern}`").elements[0].matches(shape, {"depth": 4}) == fits


def test_examples_hold_to_the_digits_shown(read):
    expected = read(SPEC).doc.examples[0].expected
    assert expected == [Shown(2.0, 0.005)]
    assert shows(expected, [2.004])
    assert not any(shows(expected, v) for v in ([2.006], [float("nan")], [2.0, 2.0], 2.0, ["2"]))
