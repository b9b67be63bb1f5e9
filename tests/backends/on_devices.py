"""Trains one model on as many devices as it is given, and stores what `test_devices` compares."""

import datetime
import sys
from pathlib import Path

sys.modules["tensorflow"] = None

import keras  # noqa: E402
import numpy as np  # noqa: E402
from keras import layers  # noqa: E402

import layers_lib as ll  # noqa: E402

BATCH = 8


def results(rows=slice(None)):
    """Returns the weights after two steps, and a draw of noise, given some rows of each batch."""
    keras.utils.set_random_seed(0)
    tokens, labels = (keras.Input((6,), dtype="int32") for _ in "xy")
    embedding = layers.Embedding(8, 8, mask_zero=True, name="embedding")
    x = ll.WeightNorm(ll.Conv(8, 2, padding="causal"))(embedding(tokens))
    parts = ll.Attention(2, causal=True, rotary={}), ll.MixtureOfExperts(3, 4, balance=1)
    x = ll.ConvBlock(8, kernel_sizes=[2], norm="batch")(x)
    x = ll.RecomputeStack([*map(ll.Residual, parts), ll.Residual(ll.FeedForward(4), norm="batch")])(
        x
    )
    blocks = [[ll.Residual(ll.FeedForward(4), norm=n) for n in ("layer", "batch")] for _ in "ab"]
    x = ll.ReversibleStack(blocks)(x)
    head = ll.CrossEntropyHead(8, embedding=embedding, chunk_size=4)
    model = keras.Model(
        [tokens, labels], [*(layers.Dense(8)(x) for _ in "ab"), head(x, labels=labels)]
    )
    losses = [ll.CrossEntropyLoss(), ll.CrossEntropyLoss(reduction="sum"), None]
    model.compile(keras.optimizers.SGD(0.1), losses, loss_weights=[1.0, 0.05, 1.0])
    rng = np.random.default_rng(0)
    for step in range(2):
        x, y = rng.integers(1, 8, (2, BATCH, 6))
        x[BATCH // 2 :, 1:] = 0  # One half of the batch is nearly all padding.
        if not step and keras.backend.backend() == "jax":  # Initializes the `WeightNorm`.
            model([x, y], training=True)
        model.train_on_batch([x[rows], y[rows]], [y[rows]] * 3)
    noise = ll.Dropout(0.5, seed=0)(np.ones(64, "float32"), training=True)
    return [keras.ops.convert_to_numpy(noise), *model.get_weights()]


def budgeted(rows=slice(None)):
    """Returns the weights after a step in which unequal shares get unequal plans."""
    keras.utils.set_random_seed(0)
    blocks = [ll.Residual(ll.MixtureOfExperts(3, 8, balance=1), norm="batch") for _ in range(6)]
    shapes = [(size, 16, 4) for size in (1, BATCH - 1)]
    budget = ll.RecomputeStack(blocks).plan((BATCH, 16, 4)).peak_bytes
    stack = ll.RecomputeStack(blocks, memory_budget=budget)
    model = keras.Sequential([keras.Input((16, 4)), stack])
    model.compile(keras.optimizers.SGD(0.1), ll.CrossEntropyLoss())
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(BATCH, 16, 4)).astype("float32"), rng.integers(4, size=(BATCH, 16))
    if not rows.start:  # One process may look into the model alone.
        assert stack.plan(shapes[0]).reruns == 0 < stack.plan(shapes[1]).reruns
        assert ll.find_nonfinite(model, x, y) is None
    model.train_on_batch(x[rows], y[rows])
    return model.get_weights()


def main(folder, way, rank=0):
    rows, rank = slice(None), int(rank)
    if way == "processes":
        from torch import distributed

        store, patience = f"file://{folder}/store", datetime.timedelta(minutes=3)
        distributed.init_process_group("gloo", store, patience, world_size=2, rank=rank)
        np.savez(Path(folder) / f"budgeted {rank}", *budgeted(slice(1, None) if rank else slice(1)))
        rows = slice(rank * BATCH // 2, (rank + 1) * BATCH // 2)
    elif way == "data":
        keras.distribution.set_distribution(keras.distribution.DataParallel())
    else:
        layouts = keras.distribution.LayoutMap(keras.distribution.DeviceMesh((2, 2), ["x", "y"]))
        layouts["embedding/embeddings"] = ("y", None)
        layouts["hidden/kernel"] = (None, "y")
        parallel = keras.distribution.ModelParallel(layout_map=layouts, batch_dim_name="x")
        keras.distribution.set_distribution(parallel)
    np.savez(Path(folder) / str(rank), *results(rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
