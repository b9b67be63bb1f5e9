"""The formulas that only an accelerator would take, judged on the CPU."""

import numpy as np
import pytest
import tensorflow as tf

import layers_lib as ll
from layers_conform import conformance_test
from layers_lib._backends.tensorflow import blockwise

IS_CPU_HOST = blockwise.is_cpu_host


@pytest.fixture(autouse=True)
def _as_on_an_accelerator(monkeypatch):
    monkeypatch.setattr(blockwise, "is_cpu_host", lambda: False)


test_routes = pytest.mark.slow(
    conformance_test(
        "layer_norm,LayerNorm,GroupNorm,discretized_mix_logistic_loss",
        checks="gradients,second_order,execution,hard_inputs,precision,shapes",
        profile="quick",
    )
)


@pytest.mark.parametrize(
    ("device", "is_cpu"), [("CPU:1", True), ("GPU:0", False), ("TPU:0", False)]
)
def test_the_device_scope_decides(device, is_cpu):
    def traced():
        with tf.device(device):
            assert IS_CPU_HOST() == is_cpu

    tf.function(traced, autograph=False).get_concrete_function()


def test_a_cpu_can_be_asked_for_beside_a_gpu(monkeypatch):
    gpu = tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda: [gpu])
    assert not IS_CPU_HOST()
    with tf.device("CPU:0"):
        assert IS_CPU_HOST() and tf.function(IS_CPU_HOST, autograph=False)()


@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.parametrize(
    ("make", "axes"), [(ll.LayerNorm, 2), (lambda: ll.GroupNorm(1, epsilon=1e-6), (1, 2))]
)
@pytest.mark.parametrize(
    ("values", "tolerance"),
    [
        (lambda x: 1e6 + x, 1e-5),
        (lambda x: 1e12 / 3 + 0 * x, 0),
        (lambda x: x + 1e4 * (np.arange(768) == 0), 1e-4),
        (lambda x: x + 1e4 * (np.arange(768) < 12), 3e-4),  # The pivot is at its farthest.
        (lambda x: x + 1e4 * (np.arange(128)[:, None] < 2), 3e-4),
    ],
)
def test_one_pass_statistics_on_hard_rows(make, axes, values, tolerance, jit_compile):
    x, layer = values(np.random.default_rng(0).normal(size=(2, 128, 768))).astype("float32"), make()
    layer.build(x.shape)

    @tf.function(jit_compile=jit_compile)
    def trained(x):
        with tf.GradientTape():
            return layer(x)

    centered = x - x.mean(axes, float, keepdims=True)
    expected = centered / np.sqrt((centered**2).mean(axes, keepdims=True) + 1e-6)
    np.testing.assert_allclose(trained(x), expected, atol=tolerance, rtol=0)
