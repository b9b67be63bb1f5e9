"""The head, the wrappers, stored files and the arguments that JAX and PyTorch users have."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from hand_loop import BACKEND, assert_same, gradients, normal, only_jax, only_torch
from keras import layers, ops

import layers_lib as ll
from layers_lib import research

RECORDS = sorted((Path(__file__).parents[1] / "compatibility/records").glob("*/*.keras"))


def arrays(path, kind):
    return list(np.load(path.with_suffix(f".{kind}.npz")).values())


@pytest.mark.parametrize("path", RECORDS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_a_model_stored_on_tensorflow_opens(path, tmp_path):
    keras.saving.load_model(path).save(tmp_path / "again.keras")
    model, inputs = keras.saving.load_model(tmp_path / "again.keras"), arrays(path, "inputs")
    expected = arrays(path, "outputs")
    if model.compiled:  # Its scores and its weights after one more step.
        scores = model.train_on_batch(inputs[0], inputs[1:], return_dict=True)
        return assert_same(
            [np.array(sorted(scores.values())), *model.get_weights()], expected, 1e-4
        )
    outputs = keras.tree.flatten(model.predict_on_batch(inputs))
    for symbol, found, due in zip(model.outputs, outputs, expected, strict=True):
        # Each backend makes other numbers of a seed.
        if not getattr(symbol._keras_history.operation, "function", "").startswith(
            ("sample", "sli")
        ):
            assert_same([found], [due], 1e-4)


@pytest.mark.parametrize("kind", ["plain", "untied", "capped", "lora", "int8", "own call"])
def test_the_head_is_its_embedding(kind):
    class Scaled(layers.ReversibleEmbedding):
        def call(self, x, reverse=False):
            return 2 * super().call(x, reverse)

    options = {"untied": {"tie_weights": False}, "capped": {"logit_soft_cap": 0.1}}.get(kind, {})
    embedding = (Scaled if kind == "own call" else layers.ReversibleEmbedding)(11, 4, **options)
    head = ll.CrossEntropyHead(11, embedding=embedding, chunk_size=4)
    head.build((2, 5, 4))
    if kind == "lora":
        embedding.enable_lora(2)
        embedding.lora_embeddings_b.assign(normal(2, 4))
    if kind == "int8":
        embedding.quantize("int8")
    labels, x = np.arange(10).reshape(2, 5), 10 * normal(2, 5, 4)

    def plain(x):
        return ops.mean(ll.cross_entropy(labels, embedding(x, reverse=True)))

    def ours(x):
        head(x, labels=labels)
        return head.losses[0]

    assert_same(gradients(ours, x, head.variables), gradients(plain, x, head.variables), 1e-4)


def test_a_language_model_trains_and_is_stored(tmp_path):
    tokens, labels = (keras.Input((None,), dtype="int32") for _ in "xy")
    embedding = layers.Embedding(9, 8, mask_zero=True)
    blocks = [
        ll.Residual(ll.WeightNorm(ll.Conv(8, 2, padding="causal")), rate=0.1, seed=-(2**40)),
        ll.Residual(ll.DropConnect(layers.GRU(8, return_sequences=True), 0.1)),
        ll.Recompute(ll.Residual(ll.FeedForward(8, gated=True))),
        ll.SRU(),
    ]
    hidden = ll.RecomputeStack(blocks)(ll.AddTimingSignal()(embedding(tokens)))
    head = ll.CrossEntropyHead(9, embedding=embedding, chunk_size=4)
    model = keras.Model([tokens, labels], head(hidden, labels=labels))
    model.compile(keras.optimizers.Adam(0.05))
    x = np.arange(24).reshape(4, 6) % 9
    model([x, x], training=True)  # JAX's `fit` cannot initialize a `WeightNorm`.
    losses = model.fit([x, (x + 1) % 9], epochs=15, verbose=0).history["loss"]
    assert losses[-1] < 0.7 * losses[0]
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert len(loaded.weights) == len(model.weights)
    assert_same(*([each.predict_on_batch([x, x])] for each in (loaded, model)))


def test_weight_norm_initializes_from_all_the_steps():
    layer, x = layers.TimeDistributed(ll.WeightNorm(layers.Dense(2))), 5 + 3 * normal(6, 4, 3)
    model = keras.Sequential([keras.Input((None, 3)), layer])
    model.compile(keras.optimizers.SGD(0.0), "mse")
    if BACKEND == "jax":
        twin = keras.models.clone_model(model)
        twin.compile("sgd", "mse")
        with pytest.raises(Exception, match=r"First call `model\(batch, training=True\)`"):
            twin.fit(x, x[..., :2], verbose=0)
        model(x, training=True)
    model.fit(x, x[..., :2], verbose=0)
    y = model.predict_on_batch(x)
    np.testing.assert_allclose([y.mean((0, 1)), y.std((0, 1))], [[0, 0], [1, 1]], atol=1e-4)


def test_a_shared_weight_norm_is_called_twice():
    layer = ll.WeightNorm(layers.Dense(3, "tanh"))
    layer(normal(8, 3), training=True)
    found, expected = (
        gradients(
            lambda x, t=t: ops.sum(layer(layer(x, training=t), training=t)),
            normal(4, 3),
            layer.variables,
        )
        for t in (True, False)
    )
    assert_same(found, expected)


def test_a_sparse_support():
    support, x = np.triu(normal(4, 4)), normal(2, 4, 3)
    if BACKEND == "jax":
        sparse = pytest.importorskip("jax.experimental.sparse").BCOO.fromdense(support, nse=13)
    else:
        sparse = ops.convert_to_tensor(support).to_sparse()
    layer = ll.DiffusionConv(2)
    layer([x, support])
    found, expected = (
        gradients(lambda x, s=s: ops.sum(layer([x, s]) ** 2), x, layer.weights)
        for s in (sparse, ops.convert_to_tensor(support))
    )
    assert_same(found, expected)


def test_no_bits_are_lost_silently():
    with pytest.raises(ValueError, match="set_x64_mode"):
        ll.LayerNorm(dtype="float64")(np.ones((1, 2)))
    with pytest.raises(ValueError, match="32 bits"):
        ll.cross_entropy(np.array([2**32 + 1]), np.zeros((1, 3)))
    far = np.array([3e9, -1e11, -0.25], "float32")
    assert_same([ll.timing_signal(far, 2)[:, 0]], [np.sin(far.astype(float))], 1e-4)
    seeds = [0, 1, -1, 2**31, 2**32, 2**32 + 1, -(2**63), 2**63 - 1]
    for draw in (
        lambda seed: ll.sample_categorical(np.zeros((20, 9)), seed=seed),
        lambda seed: ll.Dropout(0.5, seed=seed)(np.ones(64, "float32"), training=True),
    ):
        assert len({ops.convert_to_numpy(draw(seed)).tobytes() for seed in seeds}) == len(seeds)


def test_neighbouring_seeds_share_no_draw():
    dropouts, x = [ll.Dropout(0.5, seed=seed) for seed in range(3)], np.ones(64, "float32")
    draws = [ops.convert_to_numpy(each(x, training=True)) for each in dropouts * 3]
    assert len({draw.tobytes() for draw in draws}) == 9


@only_jax
def test_a_key_is_a_seed():
    import jax

    def sample(key):
        return ll.sample_categorical(np.zeros((20, 9)), seed=key)

    keys = jax.random.split(jax.random.key(0), 2)
    np.testing.assert_array_equal(jax.jit(jax.vmap(sample))(keys), [*map(sample, keys)])


@only_torch
def test_a_kernel_one_wide_on_transposed_inputs():
    conv, x = ll.Conv(1, (3, 1), padding="valid"), ops.convert_to_tensor(normal(2, 1, 3, 1))
    conv.build((2, 3, 1, 1))
    found, expected = (
        gradients(lambda x, f=f: ops.sum(conv(f(x.transpose(1, 2))) ** 2), x, conv.weights)
        for f in (lambda x: x, lambda x: x.flatten().view(x.shape))
    )
    assert_same(found, expected)


@pytest.mark.parametrize("norm", [ll.LayerNorm, ll.InstanceNorm, lambda: ll.GroupNorm(2)])
def test_a_norm_whose_input_needs_no_gradient(norm):
    model, x = keras.Sequential([keras.Input((5, 5, 4)), norm()]), normal(2, 5, 5, 4)
    due = gradients(lambda each: ops.mean((model(each) - ops.array(x)) ** 2), x, model.weights)[2:]
    expected = [weight - slope for weight, slope in zip(model.get_weights(), due, strict=True)]
    model.compile(keras.optimizers.SGD(1.0), "mse")
    model.train_on_batch(x, x)
    assert_same(model.get_weights(), expected)


def test_unknown_lengths_inside_a_users_layer():
    class Strided(keras.Layer):
        def __init__(self):
            super().__init__()
            self.conv, self.pool = ll.Conv(4, 3, strides=2), ll.Pool(2, 3, "same")

        def call(self, x):
            return self.pool(self.conv(x))

    assert Strided()(keras.Input((None, 4))).shape == (None, None, 4)


@only_torch
def test_axes_that_torch_compile_has_made_symbolic():
    """It does so with a number that differs from one call to the next."""
    import torch

    x = ops.convert_to_tensor(normal(3, 3, 3))
    norm = torch.compile(lambda x, axes: ll.layer_norm(x, axis=axes), backend="eager")
    for axes in [(2,), (1,), (0,)]:
        assert_same([norm(x, axes)], [ll.layer_norm(x, axis=axes)])
    separable = ll.WeightNorm(ll.Conv(2, 2, separable=True), data_init=False)
    expected = separable(x)
    assert_same(
        [torch.compile(lambda x: separable(x, training=True), backend="eager")(x)], [expected]
    )


ON_ANOTHER = """
import sys, keras, numpy as np, layers_lib
model = keras.saving.load_model(sys.argv[1] + "/a.keras")
inputs = np.load(sys.argv[1] + "/x.npy")
outputs = model.predict_on_batch(inputs)
model.train_on_batch(inputs, inputs)
np.savez(sys.argv[1] + "/found", outputs, *model.get_weights())
"""


@pytest.mark.slow
@pytest.mark.parametrize("other", sorted({"tensorflow", "jax", "torch"} - {BACKEND}))
def test_a_model_stored_here_trains_on_elsewhere(other, tmp_path):
    attention = ll.Attention(2, causal=True, rotary={}, qk_norm="rms")
    parts = [
        attention,
        ll.MixtureOfExperts(3, 4),
        ll.ConvBlock(4, kernel_sizes=[2], norm="batch"),
        ll.SRU(4),
    ]
    stack = ll.RecomputeStack([ll.Residual(part) for part in parts[:3]])
    model, x = keras.Sequential([keras.Input((5, 4)), stack, parts[3]]), normal(2, 5, 4)
    model.compile(keras.optimizers.AdamW(0.01, epsilon=1e-3), "mse")
    model.train_on_batch(x, x)
    model.save(tmp_path / "a.keras")
    np.save(tmp_path / "x", x)
    command = [sys.executable, "-c", ON_ANOTHER, tmp_path]
    subprocess.run(command, env=os.environ | {"KERAS_BACKEND": other}, check=True)
    outputs = model.predict_on_batch(x)
    model.train_on_batch(x, x)
    assert_same(np.load(tmp_path / "found.npz").values(), [outputs, *model.get_weights()], 1e-4)


@only_torch
def test_the_logistic_loss_can_be_differentiated_again_and_in_a_batch():
    """Its first backward pass uses up what the forward pass left."""
    import torch

    x = torch.tensor(normal(70, 20), requires_grad=True)
    levels = np.random.default_rng(0).integers(256, size=(70, 3))
    losses = ll.discretized_mix_logistic_loss(levels, x)
    first, second = torch.tensor(normal(2, 70))
    due = torch.func.vjp(lambda x: ll.discretized_mix_logistic_loss(levels, x), x)[1]
    both = torch.stack([first, second])
    found = [*torch.autograd.grad(losses, x, both, retain_graph=True, is_grads_batched=True)[0]]
    for cotangent in (first, second):
        found.append(torch.autograd.grad(losses, x, cotangent, retain_graph=True)[0].mul_(2) / 2)
    once = lambda d: torch.autograd.grad(losses, x, d, retain_graph=True)[0]  # noqa: E731
    assert torch.equal(once(first), found[2])  # As `gradcheck` demands.
    assert_same([*found, *torch.vmap(once)(both)], [*due(first), *due(second)] * 3)


@only_torch
@pytest.mark.parametrize("positions", [1, 32, 203])
@pytest.mark.parametrize(
    ("layout", "channels", "components"),
    [("pixelcnn++", 3, 2), ("t2t", 1, 1), ("t2t", 2, 3), ("t2t", 4, 2)],
)
def test_the_logistic_loss_in_blocks_is_the_formula_and_keeps_its_input(
    monkeypatch, positions, layout, channels, components
):
    import torch

    monkeypatch.setattr("layers_lib._backends.torch.logistic._BLOCK_ELEMENTS", 500)
    given = normal(positions, ll.mix_logistic_parameter_count(components, channels))
    levels = np.random.default_rng(0).choice([0, 3, 128, 200, 255], (positions, channels))
    x, incoming = torch.tensor(given, requires_grad=True), torch.tensor(normal(positions))

    def loss(x):
        return ll.discretized_mix_logistic_loss(levels, x, layout=layout)

    due, pull = torch.func.vjp(loss, torch.tensor(given))
    found = loss(x)
    assert_same([found, *torch.autograd.grad(found, x, incoming)], [due, *pull(incoming)])
    np.testing.assert_array_equal(x.detach(), given)


@only_torch
def test_a_compiled_schedule_gives_the_gradient_of_its_own_step(require):
    require(shutil.which("c++"), "apt-get install g++")
    mix = research.ScheduledMix(4, start=0.25, blend=True)
    mix.build([(2, 3)] * 2)
    loss = lambda x: ops.sum(mix([x, ops.zeros_like(x)], training=True))  # noqa: E731
    assert_same(gradients(loss, normal(2, 3), compiled="torch too")[1:], [np.full((2, 3), 0.75)])


def test_huge_logits_of_depth_one_when_compiled():
    hidden, table, labels = 1e12 * normal(8, 1), normal(4, 1, seed=1), np.arange(8) % 4
    logits = hidden.astype(float) @ table.T
    due = (logits.max(1) - logits[range(8), labels]).sum(), table[logits.argmax(1)] - table[labels]
    loss = lambda x: ops.sum(ll.chunked_cross_entropy(labels, x, table))  # noqa: E731
    assert_same(gradients(loss, hidden), due)
