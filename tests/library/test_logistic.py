import decimal
import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import stats

import layers_lib as ll
from layers_specs.losses import logistic_loss as specs

loss = ll.discretized_mix_logistic_loss
sample = ll.sample_discretized_mix_logistic


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def every_label(levels, channels):
    return np.array(list(itertools.product(range(levels), repeat=channels)))


def with_gradient(function, y_true, y_pred):
    y_pred = tf.convert_to_tensor(y_pred)
    with tf.GradientTape() as tape:
        tape.watch(y_pred)
        value = function(y_true, y_pred)
    return value, tape.gradient(value, y_pred)


def masked(y_pred, mask):
    y_pred = np.where(mask[..., None], y_pred, np.nan)

    class Attach(keras.layers.Identity):
        def compute_mask(self, inputs, previous_mask):
            return tf.constant(mask)

    return Attach()(y_pred)


@pytest.mark.parametrize(
    ("level", "levels", "components", "expected"),
    [
        (128, 256, 1, 6.23442),
        (128, 256, 2, 6.23442),
        (0, 256, 1, 1.3104),
        (65534, 65536, 1, 12.0237),
    ],
)
def test_known_values(level, levels, components, expected):
    found = loss([level], np.zeros(3 * components, np.float32), levels=levels)
    assert float(found) == pytest.approx(expected, abs=6e-6)


def by_definition(level, levels, mean, log_scale):
    """The difference of two sigmoids, with so many digits that nothing is lost."""
    with decimal.localcontext(prec=600):
        mean, scale = decimal.Decimal(mean), decimal.Decimal(log_scale).exp()

        def below(edge):
            x = decimal.Decimal(2 * edge - 1) / (levels - 1) - 1
            return {0: 0, levels: 1}.get(edge, 1 / (1 + ((mean - x) / scale).exp()))

        return -float((below(level + 1) - below(level)).ln())


@pytest.mark.parametrize("levels", [2, 256, 65536])
def test_spec_and_library_match_the_definition_in_high_precision(levels):
    chosen = sorted({0, 1, levels // 2, levels - 2, levels - 1})
    cases = list(itertools.product(chosen, [0.0, 0.25, -1.0], [-6.0, 0.0, 9.0, 31.0, 150.0]))
    y_true = np.array([[level] for level, _, _ in cases])
    y_pred = np.array([[0, mean, log_scale] for _, mean, log_scale in cases])
    expected = [by_definition(level, levels, *rest) for level, *rest in cases]
    options = {"levels": levels, "log_scale_min": -20}
    for function, dtype, error in [
        (specs.discretized_mix_logistic_loss, np.float64, 1e-12),
        (loss, np.float64, 1e-12),
        (loss, np.float32, 1e-6),
    ]:
        found = function(y_true, y_pred.astype(dtype), **options)
        np.testing.assert_allclose(found, expected, rtol=error, atol=error)


@pytest.mark.parametrize("log_scale", [-20, -4, 3])
@pytest.mark.parametrize(("levels", "channels"), [(65536, 1), (256, 1), (7, 3), (2, 6)])
def test_probabilities_sum_to_one(levels, channels, log_scale):
    y_true, y_pred = (
        every_label(levels, channels),
        normal(ll.mix_logistic_parameter_count(2, channels)),
    )
    y_pred[2 + 2 * channels : 2 + 4 * channels] += log_scale
    nats = loss(y_true, np.tile(y_pred, (len(y_true), 1)), levels=levels)
    assert np.exp(-nats.numpy().astype(float)).sum() == pytest.approx(1, abs=3e-6)


@pytest.mark.parametrize(
    ("layout", "means", "log_scales", "coefficients"),
    [
        ("t2t", [5, 6, 7], [11, 12, 13], [17, 18, 19]),
        ("PixelCNN++", [3, 9, 15], [5, 11, 17], [7, 13, 19]),
    ],
)
def test_where_the_second_component_is(layout, means, log_scales, coefficients):
    y_pred, (red, green, blue) = normal(20), np.array([10, 200, 90]) / 127.5 - 1
    y_pred[:2] = -np.inf, 0
    c = np.tanh(y_pred[coefficients])
    shifted = y_pred[means] + [0, c[0] * red, c[1] * red + c[2] * green]
    cdf, x = stats.logistic(shifted, np.exp(y_pred[log_scales])).cdf, np.array([red, green, blue])
    expected = -np.log(cdf(x + 1 / 255) - cdf(x - 1 / 255)).sum()
    assert float(loss([10, 200, 90], y_pred, layout=layout)) == pytest.approx(expected, rel=1e-6)


def test_the_default_floor_follows_the_levels():
    for levels, floor in [(256, -7), (65536, -7 - np.log(257)), (2, -7 + np.log(255))]:
        found = loss([1], np.array([0, 0.1, -99]), levels=levels)
        np.testing.assert_allclose(found, by_definition(1, levels, 0.1, floor), rtol=1e-10)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_two_orders_of_gradient_stay_finite_and_right_at_extremes(jit_compile):
    # A mean of 0 is exactly on the edge between levels 127 and 128.
    cases = list(itertools.product([0, 127, 128, 255], [0, 3, -1e4], [-99, -6, 0, 26, 30, 1e4]))
    y_true = np.array([[level] for level, _, _ in cases])
    y_pred = np.array([[0, mean, log_scale] for _, mean, log_scale in cases])

    @tf.function(jit_compile=jit_compile, autograph=False)
    def two_orders(y_pred):
        with tf.GradientTape() as tape:
            tape.watch(y_pred)
            first = with_gradient(loss, y_true, y_pred)[1]
        return first, tape.gradient(first, y_pred)

    first, second = two_orders(y_pred.astype(np.float32))
    assert np.isfinite(second).all()
    steps = 1e-6 * np.eye(3)
    reference = specs.discretized_mix_logistic_loss
    slopes = [reference(y_true, y_pred + d) - reference(y_true, y_pred - d) for d in steps]
    np.testing.assert_allclose(first, np.transpose(slopes) / 2e-6, rtol=1e-4, atol=2e-4)
    near = y_pred[:, 1] == 0
    slope = np.subtract(*(with_gradient(loss, y_true, y_pred + d)[1] for d in [1e-8, -1e-8]))
    np.testing.assert_allclose(second[near], slope[near] / 2e-8, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("channels", [3, 4, 6])
def test_the_optimized_graph_of_the_plain_formula_has_the_same_gradient(channels):
    y_true = np.random.default_rng(0).integers(256, size=(5, channels))
    y_pred = normal(5, ll.mix_logistic_parameter_count(2, channels))
    found = tf.function(lambda p: tf.gradients(loss(y_true, p), p)[0])(y_pred)
    np.testing.assert_allclose(found, with_gradient(loss, y_true, y_pred)[1], atol=1e-5)


@pytest.mark.parametrize(
    "dtype", ["uint8", "int16", "uint32", "int64", "float16", "bfloat16", "float64"]
)
def test_labels_are_levels_in_any_dtype(dtype):
    y_true, y_pred = np.arange(256)[:, None], normal(256, 6)
    np.testing.assert_array_equal(loss(tf.cast(y_true, dtype), y_pred), loss(y_true, y_pred))


@pytest.mark.parametrize(
    ("levels", "value_range", "scale"),
    [
        (256, (-1, 1), lambda x: x / np.float32(127.5) - 1),
        (256, (0, 1), lambda x: (x / 255).astype(np.float16)),
        (65536, (-1, 1), lambda x: x * np.float32(2 / 65535) - 1),
        (65536, (-32768, 32767), lambda x: (x - 32768).astype(np.int16)),
        (256, (10**9, 10**9 + 255), lambda x: x.astype(np.int32) + 10**9),
    ],
)
def test_every_scaled_label_finds_its_level(levels, value_range, scale):
    level, y_pred = np.arange(levels, dtype=np.float32)[:, None], normal(levels, 3)
    found = loss(scale(level), y_pred, levels=levels, value_range=value_range)
    np.testing.assert_array_equal(found, loss(level, y_pred, levels=levels))


@pytest.mark.parametrize("label", [1 / 255, 3 + 1e-9, 2**32 + 1, np.inf])
def test_nearly_right_labels_are_refused(label):
    with pytest.raises(tf.errors.InvalidArgumentError, match="`y_true` must hold whole levels"):
        loss(np.array([[0], [label]]), normal(2, 3))


def test_under_xla_a_bad_label_spoils_its_own_loss_and_gradient():
    step = tf.function(lambda *x: with_gradient(loss, *x), jit_compile=True)
    nats, gradient = step(np.array([[0], [256], [3]]), normal(3, 3))
    assert np.isnan(nats).tolist() == np.isnan(gradient).any(1).tolist() == [False, True, False]


def test_positions_of_unknown_size_must_still_match():
    signature = [tf.TensorSpec([None, None, 1]), tf.TensorSpec([None, None, 3])]
    arguments = tf.zeros([2, 3, 1]), tf.zeros([3, 2, 3])
    with pytest.raises(tf.errors.InvalidArgumentError, match="same positions"):
        tf.function(lambda a, b: loss(a, b), signature)(*arguments)
    compiled = tf.function(lambda a, b: loss(a, b), signature, jit_compile=True)
    assert np.isnan(compiled(*arguments)).all()


@pytest.mark.parametrize("policy", ["mixed_bfloat16", "mixed_float16"])
@pytest.mark.parametrize("label", [257, 4097])
def test_labels_never_pass_through_16_bits(policy, label):
    keras.config.set_dtype_policy(policy)
    options = {"levels": 65536, "dtype": policy}
    x, y = np.array([[0, -1, -12]], np.float32), np.array([[label]])
    expected = specs.discretized_mix_logistic_loss(y, x.astype(float), levels=65536)[0]
    model = keras.Sequential([keras.layers.Dense(3, kernel_initializer="identity")])
    model.compile(
        "sgd", ll.DiscretizedMixLogisticLoss(**options), metrics=[ll.BitsPerDim(**options)]
    )
    logs = model.fit(x, y, verbose=0).history
    assert logs["loss"][0] == pytest.approx(expected, rel=1e-6)
    assert logs["bits_per_dim"][0] == pytest.approx(expected / np.log(2), rel=1e-6)


def test_masked_positions_may_hold_anything():
    mask = np.array([[True, True, False], [True, False, False]])
    y_true, y_pred = np.where(mask, 7, -1)[..., None], normal(2, 3, 3)
    expected = specs.discretized_mix_logistic_loss(y_true[mask], y_pred[mask]).mean()
    value, gradient = with_gradient(ll.DiscretizedMixLogisticLoss(), y_true, masked(y_pred, mask))
    assert float(value) == pytest.approx(expected)
    assert gradient.numpy()[mask].any() and not gradient.numpy()[~mask].any()
    assert float(ll.BitsPerDim()(y_true, masked(y_pred, mask))) == pytest.approx(
        expected / np.log(2)
    )
    assert float(ll.DiscretizedMixLogisticLoss()(y_true, masked(y_pred, mask & False))) == 0


@pytest.mark.parametrize(
    "reduction", ["sum_over_batch_size", "sum", "mean_with_sample_weight", None]
)
def test_reductions_agree_with_those_of_keras(reduction):
    mask, weights = normal(2, 5) > 0, np.abs(normal(5, 2).T)
    y_true, y_pred = np.full((2, 5, 1), 9), normal(2, 5, 3)

    class Wrapped(keras.losses.Loss):
        def call(self, y_true, _):
            return loss(y_true, y_pred)

    found, expected = (
        kind(reduction=reduction)(y_true, masked(y_pred, mask), weights)
        for kind in (ll.DiscretizedMixLogisticLoss, Wrapped)
    )
    np.testing.assert_allclose(found, expected, rtol=1e-6)


@pytest.mark.parametrize("shape", [(2,), (2, 1), (2, 1, 1, 1)])
def test_one_weight_an_example_is_not_taken_for_one_a_column(shape):
    y_true, y_pred, weights = (
        np.full((2, 2, 2, 1), 9),
        normal(2, 2, 2, 3),
        np.reshape([3, 0], shape),
    )
    first = specs.discretized_mix_logistic_loss(y_true[0], y_pred[0]).mean()
    found = ll.DiscretizedMixLogisticLoss()(y_true, y_pred, weights)
    assert float(found) == pytest.approx(1.5 * first)
    assert float(ll.BitsPerDim()(y_true, y_pred, weights)) == pytest.approx(first / np.log(2))


def test_weights_for_other_positions_are_refused():
    with pytest.raises(ValueError, match="`sample_weight` must match the leading axes"):
        ll.DiscretizedMixLogisticLoss()(np.zeros((2, 5, 1)), normal(2, 5, 3), np.ones(5))


@pytest.mark.slow
@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_model_of_padded_sequences_trains_saves_and_stops_early(tmp_path, jit_compile):
    ids = np.array([[1, 2, 0], [2, 0, 0]] * 4)
    y = np.choose(ids, [-9, -1, 1])[..., None]
    options = {"levels": 3, "value_range": (-1, 1), "log_scale_min": -3}
    model = keras.Sequential([keras.layers.Embedding(3, 6, mask_zero=True)])
    model.compile(
        keras.optimizers.Adam(0.3),
        ll.DiscretizedMixLogisticLoss(**options),
        metrics=[ll.BitsPerDim(**options)],
        jit_compile=jit_compile,
    )
    stop = keras.callbacks.EarlyStopping("bits_per_dim", min_delta=0.01)
    bits = model.fit(ids, y, epochs=50, verbose=0, callbacks=[stop]).history["bits_per_dim"]
    assert bits[-1] < 0.01 < 1 < bits[0] and len(bits) < 50
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    assert loaded.evaluate(ids, y, verbose=0) == pytest.approx(model.evaluate(ids, y, verbose=0))


def test_the_functions_in_a_functional_model_survive_saving(tmp_path):
    inputs, x = keras.Input((None, 10)), normal(2, 4, 10)
    drawn = sample(inputs, 3, seed=5, value_range=(-1, 1))
    model = keras.Model(inputs, loss(drawn, inputs, value_range=(-1, 1)))
    model.compile(loss=loss)
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    assert loaded.loss is loss
    np.testing.assert_array_equal(loaded(x), loss(sample(x, 3, seed=5), x))


def test_a_sharp_logistic_between_two_levels_gives_each_half_the_time():
    y_pred = np.tile(np.float32([0, 0, -7]), (200_000, 1))
    drawn = sample(y_pred, 1, seed=0).numpy()
    np.testing.assert_array_equal(drawn, np.round(drawn))
    np.testing.assert_allclose(np.exp(-loss([[127], [128]], y_pred[:2])), 0.49982, atol=5e-6)
    assert [np.mean(drawn == level) for level in (127, 128)] == pytest.approx(
        [0.49982] * 2, abs=4e-3
    )
    assert 40 < np.isin(drawn, (127, 128), invert=True).sum() < 110  # 73 are expected.


@pytest.mark.parametrize("layout", ["t2t", "pixelcnn++"])
def test_whole_pixels_are_distributed_as_the_loss_says(layout):
    options, count = {"levels": 3, "layout": layout}, 100_000
    y_pred, labels = normal(20), every_label(3, 3)
    drawn = sample(np.tile(y_pred, (count, 1)), 3, seed=1, **options).numpy()
    found = np.bincount((drawn @ [9, 3, 1]).astype(int), minlength=27)
    expected = count * np.exp(-loss(labels, np.tile(y_pred, (27, 1)), **options).numpy())
    assert stats.chisquare(found, expected, sum_check=False).pvalue > 1e-3


@pytest.mark.parametrize("value_range", [None, (-1, 1), (0.1, 0.7), (10**9, 10**9 + 65535)])
def test_the_loss_takes_the_samples(value_range):
    y_pred, options = normal(5000, 10), {"levels": 65536, "value_range": value_range}
    drawn = sample(tf.cast(y_pred, tf.bfloat16), 3, seed=2, **options)
    level = sample(tf.cast(y_pred, tf.bfloat16), 3, seed=2, levels=65536)
    np.testing.assert_array_equal(loss(drawn, y_pred, **options), loss(level, y_pred, levels=65536))


@pytest.mark.parametrize("jit_compile", [False, True])
def test_which_seeds_repeat(jit_compile):
    def repeats(seed):
        draw = tf.function(lambda: sample(normal(50, 3), 1, seed=seed), jit_compile=jit_compile)
        return np.array_equal(draw(), draw())

    assert all(map(repeats, [3, tf.constant(3), tf.constant([1, 2], tf.int64)]))
    assert not any(map(repeats, [None, keras.random.SeedGenerator(3)]))


def test_different_seeds_differ():
    seeds = [3, 4, 2**32 + 3, np.array([3, 1]), tf.constant([3, 2**32], tf.int64)]
    assert len({sample(normal(50, 3), 1, seed=s).numpy().tobytes() for s in seeds}) == len(seeds)


def test_a_nan_anywhere_in_a_mixture_gives_a_nan_sample():
    y_pred = np.where(np.eye(7, 6), np.nan, normal(7, 6))
    assert np.isnan(sample(y_pred, 1, seed=0)[:, 0]).tolist() == [True] * 6 + [False]


def test_the_curvature_of_a_traced_loss_is_found_from_outside():
    """In a branch, the levels belong to a graph that the second order cannot reach."""
    rng = np.random.default_rng(0)
    x, levels = tf.constant(rng.normal(size=(3, 6))), tf.constant(rng.integers(256, size=(3, 1)))

    def loss(levels, x):
        return ll.discretized_mix_logistic_loss(levels, x)

    def in_a_branch(levels, x):
        return tf.cond(tf.reduce_sum(x) < 1e9, lambda: loss(levels, x), lambda: x[:, 0])

    def slope(loss, levels, x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            total = tf.reduce_sum(loss(levels, x))
        return tape.gradient(total, x)

    def curvature(slope, loss):
        with tf.GradientTape() as tape:
            tape.watch(x)
            penalty = tf.reduce_sum(slope(loss, levels, x) ** 2)
        return tape.gradient(penalty, x)

    traced_loss, traced_slope = (tf.function(each, autograph=False) for each in (loss, slope))
    with tf.autodiff.ForwardAccumulator(x, 2 * slope(loss, levels, x)) as forward:
        found = traced_slope(loss, levels, x)
    traced = curvature(slope, traced_loss), curvature(traced_slope, in_a_branch)
    for each in (forward.jvp(found), *traced):
        np.testing.assert_allclose(each, curvature(slope, loss), rtol=1e-9)
