"""The checks `layout` and `ragged`, on right layers. Their mistakes are in `wrong_inputs.py`."""

import keras
import pytest
import tensorflow as tf

import layers_lib as ll
from layers_conform import Adapter


class OnlyChannelsLast(keras.Layer):
    """Has neither `data_format` nor any idea of ragged inputs."""

    def __init__(self, mode="max", *, running=False, keepdims=False, **kwargs):
        super().__init__(**kwargs)
        self.pool = ll.GlobalPool(mode, running=running, keepdims=keepdims, **kwargs)

    def call(self, inputs, mask=None):
        return self.pool(tf.convert_to_tensor(inputs), mask=mask)


class OwnConstructor(ll.GroupNorm):
    def __init__(self, groups=8, *, epsilon=1e-5, center=True, scale=True, **kwargs):
        super().__init__(groups, epsilon=epsilon, center=center, scale=scale, **kwargs)


@pytest.mark.parametrize(
    ("target", "spec", "statuses"),
    [
        (OnlyChannelsLast, "GlobalPool", {"layout": "skipped", "ragged": "skipped"}),
        (OwnConstructor, "GroupNorm", {"layout": "passed"}),
    ],
)
def test_a_target_may_leave_out_the_layout(judge, target, spec, statuses):
    due = {"signature": "passed", "examples": "passed", "raises": "passed", **statuses}
    assert {check: judge(spec, check, target, profile="quick").status for check in due} == due


@pytest.mark.slow
def test_a_stock_layer_passes_on_ragged_inputs(judge):
    cases = {"mask": None, "axis": -1, "epsilon": 0.5}
    stock = Adapter(keras.layers.LayerNormalization, cases=cases)
    assert judge("LayerNorm", "ragged", stock).status == "passed"


def test_the_callers_setting_changes_no_verdict(judge):
    keras.config.set_image_data_format("channels_first")
    try:
        assert judge("Pool", "examples").status == "passed"
        assert keras.config.image_data_format() == "channels_first"
    finally:
        keras.config.set_image_data_format("channels_last")
