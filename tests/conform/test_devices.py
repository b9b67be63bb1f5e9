"""Compiling for accelerators, and running on a chosen device."""

import importlib.util
import json
import os
import sys
from pathlib import Path

import keras
import plain_layers
import pytest
import tensorflow as tf

import layers_lib as ll
from layers_conform.errors import UsageError, Violation
from layers_conform.frameworks.tensorflow import hlo
from layers_conform.frameworks.tensorflow.compilers import process
from layers_conform.runner.request import Request
from layers_conform.runner.session import Session


@pytest.fixture
def tpu(require):
    require(importlib.util.find_spec("libtpu"), "pip install '.[tpu-check]'")
    return process.compiler("tpu")


def compile_for_a_tpu(target, **request):
    request = Request(checks=("tpu",), target=target, inputs="Float[8 256]", **request)
    session = Session(request, shrink=False)
    (task,) = session.plan()
    return session.run(*task)


@pytest.mark.tpu
def test_a_users_layer_gets_its_memory_and_flops(tpu, command, tmp_path):
    flags = "--target=keras.layers:Dense", "--arguments=units=512", "--inputs=Float[64 256]"
    run = command("--checks=tpu", *flags, "--json=report.json")
    (result,) = json.loads((tmp_path / "report.json").read_text())["results"]
    training = result["compiled"][0]
    assert {each["policy"] for each in result["compiled"]} == {"float32", "mixed_bfloat16"}
    assert training["flops"] == pytest.approx(3 * 2 * 64 * 256 * 512, rel=0.05)
    assert training["memory_bytes"] == pytest.approx(
        4 * 2 * (64 + 512) * 256 + 4 * 64 * 512, rel=0.2
    )
    assert f"{training['flops']:,} FLOPs" in run.stdout and run.returncode == 0


@tf.custom_gradient
def on_the_host_in_the_backward_pass(x):
    return 2 * x, lambda dy: tf.ensure_shape(tf.numpy_function(abs, [dy], dy.dtype), dy.shape)


def selects(x):
    return x * tf.reduce_sum(tf.boolean_mask(x, x > 0))


def counts_to_a_value(x):
    return x * tf.cast(tf.reduce_sum(tf.range(tf.argmax(x[0]))), x.dtype)


@pytest.mark.parametrize(
    ("function", "saying"),
    [
        (lambda x: on_the_host_in_the_backward_pass(x), "PyFunc"),
        (selects, "depends on the data"),
        (counts_to_a_value, "must be a compile-time constant"),
    ],
)
@pytest.mark.tpu
def test_a_host_op_or_a_shape_that_depends_on_the_data_fails(tpu, function, saying):
    result = compile_for_a_tpu(function)
    assert result.status == "failed" and saying in result.message


@pytest.mark.tpu
def test_the_compiler_itself_can_refuse(tpu):
    too_large = tf.TensorSpec([2**16, 2**17])  # A shape alone: nothing here holds its 32 GiB.
    with pytest.raises(Violation, match=r"TPU v5e compiler refuses it.*RESOURCE_EXHAUSTED"):
        tpu.compile(hlo.for_device("TPU", tf.sin, too_large))


@pytest.mark.tpu
def test_a_compilation_has_a_time_limit_and_the_next_one_works(tpu):
    program = hlo.for_device("TPU", tf.sin, tf.zeros(8))
    with pytest.raises(Violation, match="did not finish in"):
        tpu.compile(program, time_limit=1e-4)
    assert tpu.compile(program).memory_bytes > 0


@pytest.mark.tpu
def test_the_compiler_has_no_network(tpu, require):
    tpu.compile(hlo.for_device("TPU", tf.sin, tf.zeros(8)))
    require(tpu.is_isolated, "a Linux that allows network namespaces")
    child = Path("/proc", str(tpu._process.pid))
    assert b"TPU_SKIP_MDS_QUERY=1" in (child / "environ").read_bytes().split(b"\0")
    assert os.readlink(child / "ns/net") != os.readlink("/proc/self/ns/net")


@pytest.mark.parametrize("kind", ["tpu", "gpu"])
def test_without_the_extra_it_is_skipped_with_the_command(kind, judge, monkeypatch):
    monkeypatch.setitem(sys.modules, process.CHIPS[kind].module, None)
    monkeypatch.setattr("layers_conform.frameworks.tensorflow.compiling.compiler", process.Compiler)
    result = judge("LayerNorm", kind)
    assert result.status == "skipped" and f"pip install '.[{kind}-check]'" in result.message


def test_no_profile_compiles():
    for request in (Request(profile="full"), Request(target=keras.layers.ReLU)):
        assert not {"tpu", "gpu"} & {check for _, check in Session(request).plan()}


def test_checks_run_on_the_device_without_tf32(judge):
    seen = set()

    class Spy(plain_layers.LayerNorm):
        def widen(self, inputs):
            if tf.executing_eagerly():
                tf32 = tf.config.experimental.tensor_float_32_execution_enabled()
                seen.add(((inputs + 1).device[-5:], tf32))
            return super().widen(inputs)

    result = judge("LayerNorm", "reference", Spy, device="cpu:1", profile="quick")
    assert (result.status, seen) == ("passed", {("CPU:1", False)})
    assert "--device=cpu:1" in result.command
    assert tf.config.experimental.tensor_float_32_execution_enabled()


def test_a_missing_device_is_an_error(judge):
    with pytest.raises(
        UsageError, match="--device=GPU:7: TensorFlow sees no such device, only CPU:0"
    ):
        judge("LayerNorm", "reference", device="GPU:7")


@pytest.mark.parametrize("shape", [[5, 5], [2, 5, 5]])
@pytest.mark.tpu
def test_a_sparse_support_compiles_for_a_fixed_number_of_edges(tpu, shape):
    layer = ll.DiffusionConv(4)
    layer.build([(2, 5, 3), shape])

    def step(x, indices, values):
        with tf.GradientTape() as tape:
            tape.watch([x, values])
            y = layer([x, tf.SparseTensor(indices, values, shape)])
        return [*map(tf.convert_to_tensor, tape.gradient(y, [x, values, layer.kernel], y))]

    edges = tf.TensorSpec([7, len(shape)], tf.int64), tf.TensorSpec([7])
    assert tpu.compile(hlo.for_device("TPU", step, tf.TensorSpec([2, 5, 3]), *edges)).flops > 0


@pytest.mark.tpu
def test_noise_takes_a_tpu_about_its_own_size(tpu):
    def noise(seed):
        return tf.random.stateless_uniform([1024, 1024], seed)

    cost = tpu.compile(hlo.for_device("TPU", noise, tf.TensorSpec([2], tf.int32)))
    assert 4 * 2**20 <= cost.memory_bytes < 3 * 4 * 2**20
