"""The command on each framework, in a process of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from kernel_inputs import NORM, needs

needs("torch", "jax", "flax", "equinox")

SAMPLES = Path(__file__).with_name("samples")
BARRIER = "import sys\nfor name in {barred!r}:\n    sys.modules[name] = None\n"


def command(tmp_path, *arguments, barred=()):
    """Runs the command where the `barred` packages seem not to be installed."""
    (tmp_path / "sitecustomize.py").write_text(BARRIER.format(barred=barred))
    path = os.pathsep.join([str(tmp_path), str(SAMPLES), os.environ.get("PYTHONPATH", "")])
    program = [sys.executable, "-m", "layers_conform", "--jobs=1", "--json=report.json", *arguments]
    environment = os.environ | {"PYTHONPATH": path}
    return subprocess.run(program, cwd=tmp_path, env=environment, capture_output=True, text=True)


def statuses(tmp_path):
    results = json.loads((tmp_path / "report.json").read_text())["results"]
    return {result["check"]: result["status"] for result in results}


@pytest.mark.parametrize(
    ("framework", "target", "other"),
    [("torch", "zeros_for_faint", "jax"), ("jax", "forgets_a_term", "torch")],
)
def test_it_needs_no_framework_but_the_targets(tmp_path, framework, target, other):
    reference, inputs = (
        ("plain_faint", "Float[a b]") if framework == "torch" else ("plain_rms", NORM)
    )
    run = command(
        tmp_path,
        f"--target={framework}_samples:{target}",
        f"--reference={framework}_samples:{reference}",
        f"--inputs={inputs}",
        "--checks=gradients,side_effects",
        barred=("tensorflow", "keras", other),
    )
    assert statuses(tmp_path) == {"gradients": "failed", "side_effects": "passed"}
    assert f"\nimport {framework}\n" in run.stdout and f"--reference={framework}_" in run.stdout
    assert run.returncode == 1 and "Warning" not in run.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "package"),
    [(["--framework=jax"], "jax"), (["--target=torch_samples:plain_rms"], "torch")],
)
def test_a_missing_framework_gets_its_install_command(tmp_path, arguments, package):
    run = command(tmp_path, *arguments, barred=(package,))
    assert run.returncode == 2 and f"pip install '.[{package}]'" in run.stderr


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["torch", "jax"])
def test_keras_layers_on_another_backend(tmp_path, backend):
    flags = [f"--framework={backend}", "--spec_path=sample_specs", "--spec=RunningMean"]
    os.symlink(SAMPLES.parents[1] / "conform/samples/sample_specs.py", tmp_path / "sample_specs.py")
    checks = "--checks=weights,gradients,history,second_order,precision,shapes,masks,saving"
    run = command(tmp_path, *flags, "--target=keras_samples:RunningMean", checks)
    assert set(statuses(tmp_path).values()) == {"passed"}, run.stdout
    command(tmp_path, *flags, "--target=keras_samples:CountsPadding", "--checks=masks")
    assert statuses(tmp_path) == {"masks": "failed"}
    checks = "--checks=gradients,randomness,saving"
    run = command(tmp_path, flags[0], "--target=keras_samples:NoisyNorm", checks)
    assert [*statuses(tmp_path).values()] == ["passed"] * 3, run.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    "setting",
    ["torch.set_float32_matmul_precision('medium')", "torch.backends.fp32_precision = 'tf32'"],
)
def test_a_module_may_ask_for_fast_products_in_either_way(tmp_path, setting):
    (tmp_path / "products.py").write_text(
        f"import torch\n{setting}\n"
        "def product(a, b):\n"
        "    assert torch.backends.cuda.matmul.fp32_precision == 'ieee'\n"
        "    return a @ b\n"
    )
    command(
        tmp_path, "--target=products:product", "--inputs=Float[a b], Float[b c]", "--checks=sizes"
    )
    assert statuses(tmp_path) == {"sizes": "passed"}
