"""Attention over several tiles, which are made small so that small cases reach them."""

import os

import numpy as np
import pytest
from hand_loop import BACKEND, assert_same, gradients, normal
from keras import ops

import layers_lib as ll
from layers_conform.runner.request import Request
from layers_conform.runner.session import Session
from layers_lib.attention import _tiling

IS_FULL = os.environ.get("CONFORMANCE_PROFILE") == "full"


@pytest.fixture(autouse=True)
def _small_tiles(monkeypatch):
    monkeypatch.setattr(_tiling, "SIDE", 2)


@pytest.mark.slow
@pytest.mark.parametrize("check", ["gradients", "second_order", *["execution", "shapes"] * IS_FULL])
def test_the_spec_holds_in_small_tiles(check):
    profile = "full" if IS_FULL else "quick"
    request = Request(("dot_product_attention",), (check,), profile=profile)
    result = Session(request, shrink=False).run("dot_product_attention", check)
    assert result.status == "passed", result.message


@pytest.mark.parametrize("side", [2, 256])
def test_what_no_query_sees_may_be_nan(side, monkeypatch):
    monkeypatch.setattr(_tiling, "SIDE", side)
    query, both = normal(1, 3, 2, 2), normal(2, 1, 7, 1, 2, seed=1)
    shown = np.array([1, 1, 1, 1, 0, 1, 1], bool)[None, None, None]

    def loss(both):
        options = {"causal": True, "window": 3, "attention_mask": shown}
        return ops.sum(ops.sin(ll.dot_product_attention(query, both[0], both[1], **options)))

    spoiled = both.copy()
    spoiled[:, :, [0, 1, 4]] = np.nan
    assert_same(gradients(loss, spoiled), gradients(loss, both))


@pytest.mark.parametrize(("causal", "window"), [(True, None), (True, 3), (False, 2), (False, None)])
@pytest.mark.parametrize(("queries", "keys"), [(9, 9), (4, 11), (11, 4)])
def test_only_tiles_in_reach_are_visited(queries, keys, causal, window):
    grid = _tiling.Grid(_tiling.Cut.of(queries, 2), _tiling.Cut.of(keys, 3))
    behind = np.arange(queries)[:, None] + keys - queries - np.arange(keys)
    pairs = np.argwhere(((behind >= 0) | (not causal)) & (abs(behind) < (window or 99)))
    needed = {(i // grid.rows.size, j // grid.columns.size) for i, j in pairs}
    visited = list(zip(*grid.in_reach(causal, window), strict=True))
    assert needed <= {*visited} and len(visited) <= len(needed) + grid.rows.count - 1


def test_each_tile_has_its_own_dropout_and_the_gradient_has_the_same():
    layer, x = ll.Attention(1, 24, rate=0.25, kernel_initializer="identity"), np.eye(24)[None]
    layer.build(x.shape)
    layer.query_dense.kernel.assign(np.zeros((24, 24)))
    x, weights = x.astype("float32"), normal(1, 24, 24)
    _, _, *d_kernels, _ = gradients(
        lambda x: ops.sum(layer(x, training=True) * ops.array(weights)),
        x,
        layer.variables,
        compiled=False,
    )
    kept = ops.convert_to_numpy(layer(x, training=True))[0] * 24 * 0.75
    assert {*kept.round(4).flat} == {0, 1} and kept.mean() == pytest.approx(0.75, abs=0.06)
    tiles = kept.round().reshape(12, 2, 12, 2).swapaxes(1, 2).reshape(12, 12, 4)
    assert all(len(np.unique(line, axis=0)) > 2 for line in (*tiles, *tiles.swapaxes(0, 1)))
    assert_same([d_kernels[2]], [kept.T @ weights[0] / 18])


@pytest.mark.skipif(BACKEND != "tensorflow", reason="is about sizes known only at run time")
def test_a_mask_of_unknown_size_broadcasts_or_is_refused():
    import tensorflow as tf

    def attend(x, mask):
        return ll.dot_product_attention(x, x, x, attention_mask=mask)

    specs = tf.TensorSpec([1, None, 1, 2]), tf.TensorSpec([1, 1, None, None], "bool")
    traced, x = tf.function(attend, input_signature=specs), normal(1, 5, 1, 2)
    for shape in ((1, 5), (5, 1), (5, 5)):
        mask = normal(1, 1, *shape) > 0
        assert_same([traced(x, mask)], [attend(x, mask)])
    with pytest.raises(tf.errors.InvalidArgumentError):
        traced(x, np.ones((1, 1, 5, 4), bool))
