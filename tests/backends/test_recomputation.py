"""Recomputation gives the plain model's gradients and state, and keeps little."""

import dataclasses
import functools
import weakref

import keras
import numpy as np
import pytest
from hand_loop import BACKEND, assert_same, gradients, normal, only_jax, only_torch
from keras import layers, ops

import layers_lib as ll


class Block(keras.Layer):
    """Has noise, statistics, a loss, a mask to read, and a layer that may be shared."""

    def __init__(self, last, seed):
        super().__init__()
        self.norm, self.first = layers.BatchNormalization(), layers.Dense(4, "tanh")
        self.dropout, self.last = layers.Dropout(0.3, seed=seed), last
        self.supports_masking = True

    def build(self, shape):
        for layer in (self.norm, self.first, self.last):
            if not layer.built:
                layer.build(shape)

    def call(self, x, mask=None, training=None):
        h = self.dropout(self.first(self.norm(x, mask=mask, training=training)), training=training)
        self.add_loss(0.1 * ops.mean(ops.cast(h, "float32") ** 2))
        return x + self.last(h) * (1 if mask is None else ops.cast(mask, h.dtype)[..., None])


def in_turn(blocks):
    return lambda x: functools.reduce(lambda x, block: block(x), blocks, x)


def coupled(blocks):
    def run(x):
        mask = layers.Lambda(lambda x: x, mask=lambda x, m: m)
        a, b = (layers.Lambda(lambda x, s=s: x[..., s], mask=lambda x, m: m)(x) for s in HALVES)
        for block in blocks:
            a, b = b, layers.Add()([a, block(b)])
        return mask(layers.Concatenate()([a, b]))

    return run


HALVES = slice(4), slice(4, None)
WAYS = {
    "Recompute": (in_turn, lambda blocks: in_turn([ll.Recompute(b) for b in blocks])),
    "stack": (in_turn, ll.RecomputeStack),
    "budget": (in_turn, lambda b: ll.RecomputeStack(b, memory_budget=9000, budget_shape=(4, 5, 4))),
    "model": (in_turn, None),
    "reversible": (coupled, lambda b: ll.ReversibleStack(list(zip(b[::2], b[1::2], strict=True)))),
}


def trained(arrange, width, policy="float32", wrap=lambda model: model, **options):
    keras.config.set_dtype_policy(policy)
    shared = layers.Dense(4)
    blocks = [Block(shared if i % 2 else layers.Dense(4), seed=i) for i in range(4)]
    tokens = keras.Input((5,), dtype="int32")
    embedding = layers.Embedding(7, width, mask_zero=True)
    model = keras.Model(tokens, arrange(blocks)(embedding(tokens)))
    blocks[2].first.trainable = False
    weights = [*embedding.weights, *(w for block in blocks for w in block.weights)]
    for index, weight in enumerate(weights):
        weight.assign(np.abs(normal(*weight.shape, seed=index)) / 2)
    model = wrap(model)
    model.compile(keras.optimizers.SGD(0.01), "mse", **options)
    x = np.random.default_rng(0).integers(7, size=(8, 5))
    history = model.fit(x, normal(8, 5, width), batch_size=4, shuffle=False, verbose=0).history
    return [history["loss"][0], *(weight.numpy() for weight in weights)]


@pytest.mark.parametrize(
    ("way", "policy"),
    [*((way, "float32") for way in WAYS), ("stack", "mixed_bfloat16"), ("model", "mixed_float16")],
)
def test_fit(way, policy):
    (plain, ours), width = WAYS[way], 8 if way == "reversible" else 4
    found = trained(ours, width, policy) if ours else trained(plain, 4, policy, ll.recompute_model)
    is_exact = policy == "float32" or BACKEND == "torch"  # XLA may keep more than 16 bits.
    assert_same(found, trained(plain, width, policy), 2e-5 if is_exact else 2e-2)


@only_torch
@pytest.mark.slow
@pytest.mark.parametrize("way", ["stack", "reversible"])
def test_fit_under_torch_compile(way):
    (plain, ours), width = WAYS[way], 8 if way == "reversible" else 4
    assert_same(trained(ours, width, jit_compile=True), trained(plain, width), 2e-5)


def assert_as_plain(loss_of, x, variables=(), **options):
    """`loss_of(wrap, x)` is to be the same with `recompute_grad` as with no wrapping."""
    found, expected = (
        gradients(functools.partial(loss_of, wrap), x, variables, **options)
        for wrap in (ll.recompute_grad, lambda fn: fn)
    )
    assert np.any(expected[1])
    assert_same(found, expected)


@pytest.mark.parametrize("compiled", [False, "torch too"])
def test_a_shared_layer_draws_and_updates_once_a_call(compiled):
    net = keras.Sequential([keras.Input((3,)), layers.BatchNormalization(), ll.Dropout(0.5)])

    def loss_of(wrap, x):
        block = wrap(lambda x: ops.sin(net(x, training=True)) * x)
        return ops.sum(block(wrap(lambda x: block(block(x)))(x + 1)))

    assert_as_plain(loss_of, normal(6, 3), net.variables, compiled=compiled)


def test_a_loop_variable_a_closure_and_an_attribute():
    class Scale(keras.Layer):
        def call(self, x):
            return ops.sin(x * self.factor)

    scale = Scale()

    def loss_of(wrap, x):
        outer = ops.cos(x)
        for factor in (2.0, 3.0, 4.0):
            scale.factor = factor / 3
            x = wrap(lambda x: ops.sin(scale(x) * factor) * outer)(x)  # noqa: B023
        return ops.sum(x)

    assert_as_plain(loss_of, normal(3))


def test_numpy_noise_is_exact_or_refused():
    def loss_of(wrap, x):
        rng = np.random.default_rng(0)
        noisy = wrap(lambda x: ops.sin(x * ops.array(rng.normal(size=3), "float32")))
        return ops.sum(noisy(x))

    if BACKEND == "jax":
        assert_as_plain(loss_of, normal(3))
        return
    with pytest.raises(ValueError, match="did something else when it ran again"):
        assert_as_plain(loss_of, normal(3))


def test_tensors_in_objects_and_on_layers():
    @dataclasses.dataclass(frozen=True)
    class Pair:
        first: object
        rest: object

    class Box:
        def __init__(self, value):
            self.value = value

    class Keeping(keras.Layer):
        def call(self, x):
            self.kept, self.cache["cosine"] = ops.exp(x), ops.cos(x)
            return ops.sin(self.kept)

    keeping = Keeping()
    keeping.cache = {}

    def loss_of(wrap, x):
        y = wrap(lambda x: Pair(keeping(x), {"box": Box(ops.tanh(x)), "name": "text"}))(x)
        return ops.sum(y.first + y.rest["box"].value * keeping.kept * keeping.cache["cosine"])

    assert_as_plain(loss_of, normal(3))


def test_spectral_norm():
    layer = layers.SpectralNormalization(layers.Dense(3))
    layer.build((2, 3))

    def loss_of(wrap, x):
        return ops.sum(wrap(lambda x: ops.tanh(layer(x, training=True)))(x) ** 2)

    assert_as_plain(loss_of, normal(2, 3), layer.variables)


def slope(function, x):
    if BACKEND == "jax":
        return pytest.importorskip("jax").grad(function)(x)
    return pytest.importorskip("torch").autograd.grad(function(x), x, create_graph=True)[0]


def test_a_gradient_penalty_around_and_inside():
    net = keras.Sequential([keras.Input((3,)), layers.Dense(3, "tanh"), ll.Dropout(0.2)])

    def penalty(block, x):
        return ops.sum(slope(lambda x: ops.sum(block(x) ** 2), x) ** 2)

    def loss_of(wrap, x):
        around = penalty(wrap(functools.partial(net, training=True)), x)
        return around + wrap(functools.partial(penalty, net))(x)

    assert_as_plain(loss_of, normal(4, 3), net.weights + net.non_trainable_variables)


def test_layers_that_are_not_built():
    net = keras.Sequential([layers.Dense(3, "tanh"), ll.FeedForward(4, rate=0.0)])
    first = gradients(lambda x: ops.sum(ll.recompute_grad(net)(x)), normal(2, 3), compiled=False)
    assert_same(first, gradients(lambda x: ops.sum(net(x)), normal(2, 3)))


def reversible_error(depth, initializer, **options):
    pairs = [
        [layers.Dense(16, "relu", kernel_initializer=initializer) for _ in "fg"]
        for _ in range(depth)
    ]
    stack, x = ll.ReversibleStack(pairs, **options), normal(8, 32)
    stack.build(x.shape)

    def formula(x):
        a, b = ops.split(x, 2, -1)
        for f, g in pairs:
            a = a + f(b)
            b = b + g(a)
        return ops.concatenate([a, b], -1)

    found, due = (
        np.concatenate([g.ravel() for g in gradients(f, x, stack.weights)[1:]]).astype(float)
        for f in (lambda x: ops.mean(stack(x) ** 2), lambda x: ops.mean(formula(x) ** 2))
    )
    return np.linalg.norm(found - due) / np.linalg.norm(due)


def test_reversible_blocks_that_grow():
    assert reversible_error(12, "he_normal") < 1e-4
    steep = keras.initializers.RandomNormal(0, 10, seed=0)
    assert reversible_error(3, steep, store_every=1) < 1e-5
    if BACKEND == "jax":
        assert np.isnan(reversible_error(3, steep))
        return
    with pytest.raises(ValueError, match="smaller `store_every`"):
        reversible_error(3, steep)


def kept_activations(arrange, count):
    """How many tensors of the inputs' size the backward pass is left."""
    blocks = [
        keras.Sequential([keras.Input((4,)), ll.LayerNorm(), layers.Dense(4, "tanh")])
        for _ in range(count)
    ]
    net = arrange(blocks)
    x = ops.ones((1000, 8 if isinstance(net, ll.ReversibleStack) else 4))
    net(x)
    if BACKEND == "jax":
        jax = pytest.importorskip("jax")
        held = jax.tree.leaves(jax.eval_shape(lambda x: jax.vjp(net, x)[1], x))
        return sum(each.size for each in held) / x.size
    from layers_lib._backends.torch.recomputation.footprint import _Meter

    with _Meter() as meter:
        y = net(x.requires_grad_())
    return (meter.live - y.nbytes) / x.nbytes


@pytest.mark.parametrize(
    ("way", "least", "most"),
    [("plain", 30, 200), ("Recompute", 14, 17), ("stack", 5, 9), ("reversible", 0, 3)],
)
def test_what_is_kept(way, least, most):
    assert least <= kept_activations(in_turn if way == "plain" else WAYS[way][1], 16) <= most


@only_jax
def test_the_compiler_does_not_undo_it():
    import jax

    blocks = [
        keras.Sequential([keras.Input((16,)), layers.Dense(128, "gelu"), layers.Dense(16)])
        for _ in range(12)
    ]

    def needed(net):
        step = jax.jit(jax.grad(lambda x: ops.sum(net(x) ** 2)))
        return step.lower(ops.ones((1000, 16))).compile().memory_analysis().temp_size_in_bytes

    assert needed(WAYS["Recompute"][1](blocks)) < needed(in_turn(blocks)) / 3


@only_torch
@pytest.mark.parametrize("autocast", [False, True])
def test_native_modules(autocast):
    import torch
    from torch import nn

    def run(wrap):
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(), nn.ReLU(inplace=True))
        x = torch.tensor(normal(8, 3), requires_grad=True)
        with torch.autocast("cpu", enabled=autocast), keras.device("cpu"):
            loss = wrap(net)(wrap(net)(x)).float().square().sum()
        loss.backward(retain_graph=True)
        loss.backward()
        return [x.grad, *(w.grad for w in net.parameters()), *net.buffers(), torch.rand(2)]

    assert_same(run(ll.recompute_grad), run(lambda net: net), 2e-2 if autocast else 1e-6)


@only_torch
def test_what_changes_in_place_is_refused():
    import torch

    weight = torch.ones(3, requires_grad=True)
    y = ll.recompute_grad(lambda x: torch.sin(x * weight))(torch.ones(3))
    with torch.no_grad():
        weight += 1
    with pytest.raises(ValueError, match="changed in place before the gradient"):
        y.sum().backward()
    with pytest.raises(ValueError, match="changes in place a tensor that its gradient needs"):
        ll.recompute_grad(lambda x: torch.exp(x * weight).add_(1))(torch.ones(3)).sum().backward()


@only_torch
def test_a_step_leaves_nothing_for_the_garbage_collector():
    import gc

    import torch

    dense = [layers.Dense(2, "tanh") for _ in range(8)]
    nets = ll.RecomputeStack(dense[:4]), ll.ReversibleStack([dense[4:6], dense[6:]])
    for net in nets:
        net(torch.ones(3, 4))
        gc.disable()
        try:
            x = torch.ones(3, 4, requires_grad=True) * 2
            storage = weakref.ref(x.untyped_storage())
            net(x).sum().backward()
            del x
            assert storage() is None
        finally:
            gc.enable()


@only_torch
def test_rebound_buffers_own_generators_and_inputs_changed_in_place():
    import torch

    class Averaging(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("average", torch.ones(3))
            self.generator = torch.Generator().manual_seed(0)

        def forward(self, x):
            self.stored = torch.nn.functional.leaky_relu_(x).sin()
            self.average = 0.9 * self.average + 0.1 * self.stored.detach()
            return self.stored * self.average * torch.randn(3, generator=self.generator)

    def run(wrap):
        module, x = Averaging(), torch.tensor([-1.0, 0.5, 2.0], requires_grad=True)
        wrap(module)(wrap(module)(2 * x)).sum().backward(retain_graph=True)
        module.stored.sum().backward()
        return [x.grad, module.average, torch.rand(1, generator=module.generator)]

    assert_same(run(ll.recompute_grad), run(lambda module: module))


@only_torch
def test_noise_with_no_seed():
    def run(wrap):
        keras.utils.set_random_seed(0)
        noisy = wrap(lambda x: ops.sum(ops.sin(x * keras.random.normal([3]))))
        return [each for _ in range(2) for each in gradients(noisy, normal(3))]

    assert_same(run(ll.recompute_grad), run(lambda fn: fn))


@only_torch
def test_the_output_of_a_reversible_stack_is_changed_in_place():
    stack = ll.ReversibleStack([[layers.Dense(2, "tanh") for _ in "fg"] for _ in range(2)])
    stack.build((3, 4))
    found, expected = (
        gradients(lambda x, name=name: getattr(stack(x), name)().sum(), normal(3, 4), stack.weights)
        for name in ("relu_", "relu")
    )
    assert_same(found, expected)
