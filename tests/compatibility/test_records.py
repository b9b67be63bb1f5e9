"""What users stored and wrote against earlier releases still works."""

import json
import subprocess
import sys

import keras
import numpy as np
import pytest
import record
import tensorflow as tf

MODELS = sorted(record.RECORDS.glob("*/*.keras"))
ADD = "Run `make record`, which only adds."


def arrays(path, kind):
    return list(np.load(path.with_suffix(f".{kind}.npz")).values())


def assert_same_results(found, path):
    for index, (a, b) in enumerate(zip(found, arrays(path, "outputs"), strict=True)):
        np.testing.assert_allclose(a, b, 1e-4, 1e-4, err_msg=f"Result {index}", strict=True)


def lost_from(stored, loaded, place=""):
    """Where `loaded` lacks or has changed a part of `stored`. It may have more keys."""
    if isinstance(stored, dict) and isinstance(loaded, dict):
        keys = stored.keys() - {"shared_object_id", "module", "build_config"}
        return [p for k in keys for p in lost_from(stored[k], loaded.get(k), f"{place}/{k}")]
    if isinstance(stored, list) and isinstance(loaded, list) and len(stored) == len(loaded):
        pairs = enumerate(zip(stored, loaded, strict=True))
        return [p for index, pair in pairs for p in lost_from(*pair, f"{place}/{index}")]
    return [] if stored == loaded else [f"{place}: {stored} became {loaded}"]


@pytest.mark.parametrize("path", MODELS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_a_stored_model_opens_whole(path, tmp_path):
    model = keras.saving.load_model(path)
    model.save(tmp_path / "again.keras")
    assert lost_from(*map(record.stored_config, (path, tmp_path / "again.keras"))) == []
    assert_same_results(record.results(model, arrays(path, "inputs")), path)

    for weight in model.weights:
        weight.assign(np.zeros(weight.shape, weight.dtype))
    model.load_weights(path.with_suffix(".weights.h5"))
    assert_same_results(record.results(model, arrays(path, "inputs")), path)


def test_everything_that_can_be_stored_has_been():
    assert record.storable_names() - record.stored_names() == set(), ADD


SERVE = """
import pathlib, sys
import numpy as np, tensorflow as tf
for name in ("layers_lib", "layers_specs", "layers_conform"):
    sys.modules[name] = None
exported = tf.saved_model.load("exported")
for folder in map(pathlib.Path, sys.argv[1:]):
    inputs = list(np.load(folder / "layers.inputs.npz").values())
    np.savez(folder.name, *getattr(exported, f"serve{folder.name}")(inputs))
"""


@pytest.mark.slow
def test_every_layer_is_served_without_the_library(tmp_path):
    archive, paths = keras.export.ExportArchive(), sorted(record.RECORDS.glob("*/layers.keras"))
    for path in paths:
        model = keras.saving.load_model(path)
        signature = [tf.TensorSpec(x.shape, x.dtype) for x in model.inputs]
        archive.track_and_add_endpoint(f"serve{path.parent.name}", model, [signature])
    archive.write_out(tmp_path / "exported", verbose=False)
    command = [sys.executable, "-c", SERVE, *(path.parent for path in paths)]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    for path in paths:
        assert_same_results(np.load(tmp_path / f"{path.parent.name}.npz").values(), path)


def breaks(old, new):
    """The ways in which a call that fitted the parameters `old` may not fit `new`."""
    if new is None:
        return ["it is gone"]
    by_position = [[p[0] for p in side if p[1].startswith("POSITIONAL")] for side in (old, new)]
    found = [f"{p[0]} is gone or has changed" for p in old if p not in new]
    added = [p for p in new if p not in old and not p[1].startswith("VAR_")]
    found += [f"{p[0]} is new and required" for p in added if p[2] is None]
    if by_position[1][: len(by_position[0])] != by_position[0]:
        found.append("the order has changed")
    return found


def test_no_signature_or_flag_has_changed():
    today = json.loads(json.dumps(record.interface()))
    recorded = [item for each in record.recorded_interfaces() for item in each.items()]
    assert [(k, found) for k, old in recorded if (found := breaks(old, today.get(k)))] == []


def test_every_signature_and_flag_is_recorded():
    assert list(record.unrecorded_interface()) == [], ADD


@pytest.mark.parametrize(
    ("changed", "is_a_break"),
    [
        (lambda x, y=1, *, z=2: 0, False),
        (lambda x, y=1, **more: 0, False),
        (lambda x, y=2: 0, True),
        (lambda x, why=1: 0, True),
        (lambda x, *, y=1: 0, True),
        (lambda x, z=0, y=1: 0, True),
        (lambda x, y=1, *, z: 0, True),
    ],
)
def test_the_guard_knows_a_break(changed, is_a_break):
    assert bool(breaks(*map(record.parameters, (lambda x, y=1: 0, changed)))) == is_a_break
