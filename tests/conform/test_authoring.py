"""`layers-conform new` and `layers-conform sync`."""

import ast
import itertools
import sys
from pathlib import Path

import pytest

from layers_conform.authoring.scaffold import scaffold
from layers_conform.authoring.skeleton import skeleton
from layers_conform.authoring.sync import sync
from layers_conform.errors import UsageError
from layers_conform.reading.catalogue import load_specs
from layers_conform.runner.request import Request
from layers_conform.runner.session import Session

_numbers = itertools.count()


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)


def statuses(spec_path):
    session = Session(Request(spec_path=spec_path), shrink=False)
    return {check: session.run(name, check).status for name, check in session.plan()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "module", "maths"),
    [
        ("MyGain", "my_gain", "self.factor * self.gain * inputs"),
        ("my_scale", "my_scale", "factor * __import__('keras').ops.array(x)"),
    ],
)
def test_skeleton_fails_until_its_maths_is_written(name, module, maths):
    spec_file, implementation = Path(f"{module}_spec.py"), Path(f"{module}.py")
    assert str(spec_file) in scaffold(name, None)
    with pytest.raises(UsageError, match=r"_spec\.py:\d+: Finish the spec"):
        scaffold(name, None)
    spec_file.write_text(spec_file.read_text().replace("TODO: ", ""))
    del sys.modules[spec_file.stem]

    assert str(implementation) in scaffold(name, None)
    before = statuses(str(spec_file))
    assert before.pop("signature") == "passed"
    assert set(before.values()) == {"failed"}
    assert sync(load_specs(str(spec_file)).values(), write=False) == []

    source = implementation.read_text()
    source = source.replace('raise NotImplementedError("Write the maths here.")', f"return {maths}")
    guard = "if factor <= 0: raise ValueError('Bad `factor`.')  #"
    implementation.write_text(source.replace("# TODO: raise", guard))
    del sys.modules[module]
    assert set(statuses(str(spec_file)).values()) == {"passed"}

    with pytest.raises(UsageError, match="left as it is"):
        scaffold(name, None)
    assert maths in implementation.read_text()


def test_every_spec_of_the_library_gives_a_skeleton_with_its_docstring():
    for spec in load_specs().values():
        assert ast.get_docstring(ast.parse(skeleton(spec)).body[-1]) == spec.doc.whole.text


def test_skeleton_of_a_random_layer_takes_training():
    jitter = load_specs("sample_specs")["Jitter"]
    assert "def call(self, inputs, training=None):" in skeleton(jitter)


def test_skeleton_keeps_the_conditions_on_weights():
    source = skeleton(load_specs(patterns=["LayerNorm"])["LayerNorm"])
    assert "if self.scale:\n            self.gamma = self.add_weight(name='gamma'" in source


SPEC = r'''
from layers_specs import spec

@spec(target="{module}:f", utility=True)
def f():
    r"""Says "é" and \alpha.

    More.
    """
'''


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize(
    "source",
    [
        'def f():\n    """Old."""  # Kept: é.\n    return 1\n',
        'def f():\r\n    """Old,\r\n\r\n    long.\r\n    """\r\n    return 1  # Kept: é.\r\n',
        "def f():\n    return 1  # Kept: é.\n",
        "def f(): return 1  # Kept: é.\n",
    ],
)
def test_sync_changes_the_docstring_and_nothing_else(source, encoding):
    module = f"synced_{next(_numbers)}"
    Path(f"{module}_spec.py").write_text(SPEC.format(module=module), "utf-8")
    path, original = Path(f"{module}.py"), source.encode(encoding)
    path.write_bytes(original)
    specs = load_specs(f"{module}_spec.py").values()
    assert len(sync(specs, write=False)) == 1
    assert path.read_bytes() == original

    sync(specs, write=True)
    assert sync(specs, write=False) == []
    written, namespace = path.read_bytes(), {}
    exec(written, namespace)
    assert namespace["f"]() == 1
    assert namespace["f"].__doc__.startswith('Says "é" and \\alpha.')
    assert written.startswith(original[:8]) and "# Kept: é.".encode() in written
    assert written.count(b"\r\n") == (written.count(b"\n") if "\r\n" in source else 0)


@pytest.mark.slow
def test_sync_check_exits_1_on_a_difference(command):
    Path("stale_spec.py").write_text(SPEC.format(module="stale"), "utf-8")
    Path("stale.py").write_text("def f():\n    pass\n")
    codes = [
        command("sync", "--spec_path=stale_spec.py", *flags).returncode
        for flags in (["--check"], [], ["--check"])
    ]
    assert codes == [1, 0, 0]
