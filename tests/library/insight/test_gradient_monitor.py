import collections
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray
from two_layer_network import GRADIENTS, NETWORK

import layers_lib as ll

RNG = np.random.default_rng(0)
IDS, Y = RNG.integers(6, size=(12, 3)), RNG.normal(size=(12, 3, 1)).astype("float32")


def events(directory):
    """`{tag: {step: value}}`, by TensorBoard's own reader, which must know each tag's plugin."""
    reader = EventAccumulator(str(directory), size_guidance={"tensors": 0})
    reader.Reload()
    found = collections.defaultdict(dict)
    for tag in reader.Tags()["tensors"]:
        plugin = reader.SummaryMetadata(tag).plugin_data.plugin_name
        assert plugin == ("histograms" if tag.startswith("gradients/") else "scalars")
        found[tag] = {event.step: make_ndarray(event.tensor_proto) for event in reader.Tensors(tag)}
        assert len(found[tag]) == len(reader.Tensors(tag)), "A step was written twice."
    return dict(found)


def assert_logged(found, name, step, gradient, rtol=1e-5):
    gradient = np.asarray(gradient, float)
    counts, edges = np.histogram(gradient, 30)
    histogram = found[f"gradients/{name}"][step]
    assert histogram[:, 2].sum() == gradient.size
    extremes = [histogram[0, 0], histogram[-1, 1]]
    np.testing.assert_allclose(extremes, [gradient.min(), gradient.max()], rtol, 1e-7)
    if gradient.size > 1 and rtol <= 1e-5:
        np.testing.assert_array_equal(histogram[:, 2], counts)
        np.testing.assert_allclose(histogram[:, 0], edges[:-1], atol=1e-6)
    np.testing.assert_allclose(found[f"gradient_norm/{name}"][step], np.linalg.norm(gradient), rtol)


def one_weight(optimizer="sgd", **options):
    dense = layers.Dense(1, use_bias=False, kernel_initializer="ones", name="dense")
    model = keras.Sequential([dense], name="net")
    model.compile(optimizer, "mse", **options)
    return model


def fit_on_two(model, *callbacks, count=1, **options):
    x, y = np.full((count, 1), 2.0), np.zeros((count, 1))
    return model.fit(x, y, callbacks=list(callbacks), verbose=0, **options)


def embedding_model(optimizer="sgd", rate=0.0, **options):
    keras.utils.set_random_seed(1)
    parts = [
        layers.Embedding(8, 4, name="table"),
        layers.Dropout(rate),
        layers.Dense(1, name="out"),
    ]
    model = keras.Sequential([keras.Input([3], dtype="int32"), *parts], name="net")
    model.compile(optimizer, "mse", **options)
    return model


def gradients_of(model, x=IDS, y=Y):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((tf.cast(model(x), "float32") - y) ** 2)
    return tape.gradient(loss, model.trainable_variables)


def assert_all_logged(found, step, model, gradients, rtol=1e-5):
    dense = [tf.convert_to_tensor(gradient) for gradient in gradients]
    for variable, gradient in zip(model.trainable_variables, dense, strict=True):
        assert_logged(found, variable.path, step, gradient, rtol)
    np.testing.assert_allclose(
        found["global_gradient_norm"][step], tf.linalg.global_norm(dense), rtol
    )


MODES = [{"jit_compile": False}, {"jit_compile": True}, {"run_eagerly": True, "jit_compile": False}]


@pytest.mark.parametrize("mode", MODES, ids=["graph", "xla", "eager"])
def test_it_logs_the_training_gradient_and_not_validations(tmp_path, mode):
    validation = np.array([[3.0]]), np.zeros((1, 1))
    fit_on_two(one_weight(**mode), ll.GradientMonitor(tmp_path), validation_data=validation)
    found = events(tmp_path)
    assert_logged(found, "net/dense/kernel", 0, [8.0])
    assert found["global_gradient_norm"] == {0: 8.0}


@pytest.mark.parametrize("jit_compile", [False, True])
def test_the_two_layer_network(tmp_path, jit_compile):
    keras.config.set_dtype_policy("float64")
    model = keras.Sequential([keras.Input([2]), layers.Dense(2), layers.Dense(1, "sigmoid")])
    model.set_weights([np.array(NETWORK[name]) for name in GRADIENTS])
    loss = keras.losses.MeanSquaredError(dtype="float64")  # Of two examples: the sum over 2.
    model.compile("sgd", loss, jit_compile=jit_compile)
    data = tf.data.Dataset.from_tensors((np.array(NETWORK["x"]), np.array(NETWORK["t"])))
    model.fit(data, callbacks=[ll.GradientMonitor(tmp_path)], verbose=0, shuffle=False)
    assert_all_logged(events(tmp_path), 0, model, GRADIENTS.values())


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda: keras.optimizers.SGD(clipnorm=0.1),
        lambda: keras.optimizers.SGD(loss_scale_factor=64.0),
        lambda: keras.optimizers.SGD(gradient_accumulation_steps=2),
        lambda: keras.optimizers.LossScaleOptimizer(
            keras.optimizers.SGD(global_clipnorm=0.1), 4.0, dynamic_growth_steps=1
        ),
    ],
)
def test_gradients_are_unscaled_and_unclipped(tmp_path, optimizer):
    fit_on_two(one_weight(optimizer()), ll.GradientMonitor(tmp_path))
    assert events(tmp_path)["global_gradient_norm"] == {0: 8.0}


@pytest.mark.parametrize("case", ["graph", "xla", "mixed_float16", "mirrored"])
def test_sparse_gradients_count_as_dense_and_replicas_are_summed(tmp_path, case, mirrored):
    expected = gradients_of(embedding_model())
    assert isinstance(expected[0], tf.IndexedSlices)
    strategy = tf.distribute.get_strategy()
    if case == "mirrored":
        strategy = mirrored
    keras.config.set_dtype_policy(case if "mixed" in case else "float32")
    with strategy.scope():
        model = embedding_model(jit_compile=case == "xla")
    model.fit(IDS, Y, batch_size=12, callbacks=[ll.GradientMonitor(tmp_path)], verbose=0)
    assert_all_logged(events(tmp_path), 0, model, expected, 2e-2 if "mixed" in case else 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("jit_compile", [False, True])
def test_training_gives_the_same_result(tmp_path, jit_compile):
    results = []
    for callbacks in ([], [ll.GradientMonitor(tmp_path, update_freq=2)]):
        model = embedding_model("adam", rate=0.3, jit_compile=jit_compile)
        history = model.fit(IDS, Y, 4, 2, verbose=0, shuffle=False, callbacks=callbacks).history
        results.append([history["loss"], *(v.numpy() for v in model.variables)])
    for plain, monitored in zip(*results, strict=True):
        np.testing.assert_array_equal(plain, monitored)


@pytest.mark.parametrize(
    ("update_freq", "at_once", "steps"),
    [
        ("Epoch", 1, {0: 1, 1: 6}),
        (3.0, 1, {3: 3, 6: 6, 9: 9}),
        (3, 2, {4: 4, 7: 7, 9: 9}),
        ("epoch", 2, {0: 2, 1: 7}),
    ],
)
def test_which_steps_are_logged(tmp_path, update_freq, at_once, steps):
    model = one_weight(keras.optimizers.SGD(1 / 16), steps_per_execution=at_once)
    monitor = ll.GradientMonitor(tmp_path, update_freq=update_freq)
    fit_on_two(model, monitor, count=5, batch_size=1, epochs=2)
    halving = {label: 8 / 2 ** (step - 1) for label, step in steps.items()}
    assert events(tmp_path)["global_gradient_norm"] == halving


def test_steps_go_on_over_fits_and_compiles(tmp_path):
    model, monitor = (
        one_weight(keras.optimizers.SGD(1 / 16)),
        ll.GradientMonitor(tmp_path, update_freq=1),
    )
    fit_on_two(model, monitor)
    fit_on_two(model)
    fit_on_two(model, monitor)
    model.compile(model.optimizer, "mae")
    fit_on_two(model, monitor)
    assert events(tmp_path)["global_gradient_norm"] == {1: 8, 3: 2, 4: 2}


@pytest.mark.parametrize(
    ("update_freq", "second_fit", "steps"),
    [
        ("epoch", {"epochs": 2}, [0, 1, 2, 3]),
        ("epoch", {"epochs": 3, "initial_epoch": 1}, [0, 1, 2, 3]),
        ("epoch", {"epochs": 6, "initial_epoch": 5}, [0, 1, 5]),
        (2, {"epochs": 2}, [2, 4, 6, 8, 10, 12]),
    ],
)
@pytest.mark.parametrize("is_new", [False, True], ids=["one monitor", "a new monitor"])
def test_a_later_fit_goes_on_after_the_steps_written(
    tmp_path, update_freq, second_fit, steps, is_new
):
    model = one_weight(run_eagerly=True)
    first, other = (ll.GradientMonitor(tmp_path, update_freq=update_freq) for _ in range(2))
    fit_on_two(model, first, count=3, batch_size=1, epochs=2)
    model.optimizer.iterations.assign(2)  # As an earlier checkpoint would.
    fit_on_two(model, other if is_new else first, count=3, batch_size=1, **second_fit)
    assert sorted(events(tmp_path)["global_gradient_norm"]) == steps


@pytest.mark.parametrize(
    ("optimizer", "at_once", "steps"),
    [
        (lambda: keras.optimizers.SGD(gradient_accumulation_steps=4), 1, range(1, 13)),
        (
            lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), 1e38),
            1,
            range(1, 13),
        ),
        (keras.optimizers.SGD, 6, [6, 12, 13, 19]),
    ],
    ids=["accumulation", "skipped steps", "a short execution"],
)
def test_no_step_repeats_where_the_optimizer_counts_fewer(tmp_path, optimizer, at_once, steps):
    model = one_weight(optimizer(), steps_per_execution=at_once)
    monitor = ll.GradientMonitor(tmp_path, update_freq=1)
    data = tf.data.Dataset.from_tensors(([[2.0]], [[0.0]])).repeat(3).filter(lambda *_: True)
    for _ in range(2):
        model.fit(data, epochs=2, callbacks=[monitor], verbose=0, shuffle=False)
    assert sorted(events(tmp_path)["global_gradient_norm"]) == list(steps)


def test_only_the_chief_writes(tmp_path, monkeypatch):
    monkeypatch.setattr(type(tf.distribute.get_strategy().extended), "should_save_summary", False)
    model, monitor = one_weight(run_eagerly=True), ll.GradientMonitor(tmp_path)
    fit_on_two(model, monitor)
    monitor.log([[[1.0]]], model.trainable_variables, 1)
    assert events(tmp_path) == {}


@pytest.mark.parametrize("hook", [None, "on_train_batch_end", "on_epoch_end"])
def test_the_model_is_left_as_it_was_even_after_an_error(tmp_path, hook):
    model = one_weight()
    fit_on_two(model)
    before = dict(vars(model)), dict(vars(model.optimizer)), len(model.variables)
    failing = keras.callbacks.LambdaCallback(**({hook: lambda _, logs: 1 / 0} if hook else {}))
    try:
        fit_on_two(model, ll.GradientMonitor(tmp_path), failing)
    except ZeroDivisionError:
        assert hook
    assert model.train_function is before[0]["train_function"]
    after = set(vars(model)), set(vars(model.optimizer)), len(model.variables)
    assert after == (set(before[0]), set(before[1]), before[2])


def test_values_that_are_not_finite_show_in_the_norms(tmp_path):
    variables = [keras.Variable(np.zeros(3), name="w") for _ in range(4)]
    gradients = [[1.0, np.nan, 3.0], [np.inf] * 3, None, [3e38] * 3]
    ll.GradientMonitor(tmp_path).log(gradients, variables, 7)
    found = events(tmp_path)
    outermost = [[1, 1 + 2 / 30, 1], [3 - 2 / 30, 3, 1]]
    np.testing.assert_allclose(found["gradients/w"][7][[0, -1]], outermost)
    assert np.isnan(found["gradient_norm/w"][7]) and np.isnan(found["global_gradient_norm"][7])
    assert found["gradient_norm/w/2"][7] == np.inf and found["gradients/w/2"][7][:, 2].sum() == 0
    assert "gradients/w/3" not in found and found["gradients/w/4"][7][:, 2].sum() == 3


@pytest.mark.parametrize("where", ["eager", "graph", "on replicas", "after replicas"])
def test_a_custom_loop(tmp_path, where, mirrored):
    expected, monitor = gradients_of(embedding_model()), ll.GradientMonitor(tmp_path)
    strategy = tf.distribute.get_strategy()
    if "replicas" in where:
        strategy = mirrored
        expected = [2 * tf.convert_to_tensor(gradient) for gradient in expected]

    def step():
        gradients = gradients_of(model)
        if where != "after replicas":
            monitor.log(gradients, model.trainable_variables, tf.constant(5))
        return gradients

    with strategy.scope():
        model = embedding_model()
        run = strategy.run if where == "eager" else tf.function(strategy.run)
        gradients = run(step)
        if where == "after replicas":
            monitor.log(gradients, model.trainable_variables, 5)
    assert_all_logged(events(tmp_path), 5, model, expected)


def test_misuse_is_explained(tmp_path):
    monitor, model = ll.GradientMonitor(tmp_path), one_weight()
    with pytest.raises(ValueError, match="1 gradients and 0 variables"):
        monitor.log([1.0], [], 0)
    with pytest.raises(ValueError, match="outside it"):
        tf.function(lambda: monitor.log([], [], 0), jit_compile=True)()
    with pytest.raises(ValueError, match="one `GradientMonitor`"):
        fit_on_two(model, monitor, ll.GradientMonitor(tmp_path))
    model.train_step = lambda data: {"loss": tf.zeros(())}
    with pytest.raises(ValueError, match="saw no gradients"):
        fit_on_two(model, ll.GradientMonitor(tmp_path))


def test_without_tensorboard_it_says_so_at_once(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard.plugins.histogram", None)
    with pytest.raises(ImportError, match="pip install tensorboard"):
        ll.GradientMonitor(tmp_path)
