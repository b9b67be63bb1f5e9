"""Recomputation between the natural cut points of a model that already exists."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from layers_lib._backends import backend
from layers_lib._backends.private_keras.models import (
    GraphModel,
    functional_graph,
    graph_nodes,
    node_arguments,
)

Prepare = Callable[[Any], Any]  # Maps a layer to what is called in its place.

_UNKNOWN_SIZE = 64  # Stands for an axis, other than the batch, whose size is not known.
_LIVE_PER_OUTPUT = 3  # A replay also holds its layers' inner values, and gradients.
_PER_CROSSING = 0.1  # Among cuts that keep as much, prefers those that less crosses.
_STOCK_METHODS = ("call", "train_step", "test_step", "predict_step", "compute_loss")


def graph_of(layer: Any) -> Any:
    """Returns the functional model whose graph is all that `layer` does, or `None`."""
    graph = functional_graph(layer)
    stock = keras.Sequential if isinstance(layer, keras.Sequential) else GraphModel
    if graph is None or layer.activity_regularizer is not None:
        return None
    same = all(getattr(type(layer), name) is getattr(stock, name) for name in _STOCK_METHODS)
    return graph if same and len(graph.weights) == len(layer.weights) else None


def _size(tensor: Any) -> int:
    return math.prod(_UNKNOWN_SIZE if n is None else n for n in tensor.shape[1:])


def _work(node: Any) -> int:
    """Returns the size of all that a node's layer, and any layers in its graph, put out."""
    graph = graph_of(node.operation)
    if graph is None:
        return sum(map(_size, node.outputs))
    return sum(map(_work, graph_nodes(graph)))


def _last_uses(nodes: Sequence[Any], outputs: Sequence[Any]) -> dict[int, int]:
    """Returns the index of the last node to use each tensor, by `id`."""
    uses = {id(x): index for index, node in enumerate(nodes) for x in node.input_tensors}
    return uses | {id(y): len(nodes) for y in outputs}


def _cuts(
    inputs: Sequence[Any], nodes: Sequence[Any], last_uses: dict[int, int], work: Sequence[float]
) -> list[int]:
    """Returns the boundaries that minimize what is kept plus what the largest segment needs."""
    count = len(nodes)
    made = [(index, y) for index, node in enumerate(nodes) for y in node.outputs]
    made += [(0, x) for x in inputs]
    tensors = [(index, last_uses.get(id(y), index), _size(y)) for index, y in made]
    maker, last_use, size = np.array(tensors).T
    # kept[stop][start] is the size of what nodes `start` to `stop - 1` hand to later ones.
    kept = [
        np.bincount(maker, size * (last_use >= stop))[:stop][::-1].cumsum()[::-1]
        for stop in range(count + 1)
    ]
    before = np.concatenate([[0], np.cumsum(work)])

    def within(limit: float) -> tuple[float, list[int]]:
        least, starts = np.zeros(count + 1), [0] * (count + 1)
        for stop in range(1, count + 1):
            first = min(stop - 1, int(np.searchsorted(before, before[stop] - limit)))
            totals = least[first:stop] + kept[stop][first:] + _PER_CROSSING * kept[stop][0]
            least[stop], starts[stop] = totals.min(), first + int(totals.argmin())
        cuts = [count]
        while cuts[0]:
            cuts.insert(0, starts[cuts[0]])
        return least[count] + _LIVE_PER_OUTPUT * np.diff(before[cuts]).max(), cuts

    return min(within(before[-1] / parts) for parts in np.geomspace(1, count, 32))[1]


@keras.saving.register_keras_serializable(package="layers_lib")
class RecomputedModel(GraphModel):
    """What `recompute_model` returns: a functional model that runs its graph in segments."""

    def __init__(self, inputs: Any, outputs: Any, name: str | None = None, **kwargs: Any) -> None:
        super().__init__(inputs, outputs, name=name, **kwargs)
        self._schedule = _Schedule(self)

    def run_graph(self, inputs: Sequence[Any], prepare: Prepare) -> list[Any]:
        """Returns the flat outputs for the flat inputs."""
        return self._schedule.run(inputs, prepare)


class _Schedule:
    """A graph's nodes, in segments."""

    def __init__(self, model: Any) -> None:
        self._inputs, self._outputs = model.inputs, model.outputs
        self._nodes = graph_nodes(model)
        self._last_uses = _last_uses(self._nodes, self._outputs)
        work = [_work(node) for node in self._nodes]
        # A nested model that is a large part of the whole, such as a backbone, is cut in its turn.
        self._nested = {
            index: RecomputedModel.sharing(node.operation)
            for index, node in enumerate(self._nodes)
            if work[index] > sum(work) / 4 and graph_of(node.operation) is not None
        }
        work = [0 if index in self._nested else size for index, size in enumerate(work)]
        cuts = _cuts(self._inputs, self._nodes, self._last_uses, work) if self._nodes else []
        cuts = sorted({*cuts, *self._nested, *(index + 1 for index in self._nested)})
        self.segments = list(map(range, cuts, cuts[1:]))

    def run(self, inputs: Sequence[Any], prepare: Prepare) -> list[Any]:
        values = dict(zip(map(id, self._inputs), keras.tree.flatten(inputs), strict=True))
        for segment in self.segments:
            used = {id(x) for index in segment for x in self._nodes[index].input_tensors}
            keys = [key for key in values if key in used]
            run = functools.partial(self._run_segment, segment, prepare, keys)
            if segment.start not in self._nested:
                run = functools.partial(backend.recomputation.call_recomputed, run)
            values |= run([values[key] for key in keys])
        return [values[id(y)] for y in self._outputs]

    def _run_segment(
        self, segment: range, prepare: Prepare, keys: list[int], given: list[Any]
    ) -> dict[int, Any]:
        values, handed_on = dict(zip(keys, given, strict=True)), {}
        for index in segment:
            node = self._nodes[index]
            args, kwargs = node_arguments(node, values)
            outputs = prepare(self._nested.get(index, node.operation))(*args, **kwargs)
            for symbol, value in zip(node.outputs, keras.tree.flatten(outputs), strict=False):
                values[id(symbol)] = value
                if self._last_uses.get(id(symbol), index) >= segment.stop:
                    handed_on[id(symbol)] = value
        return handed_on


def recompute_model(model: keras.Model) -> keras.Model:
    """Returns a model that shares the layers of `model` and recomputes between its cut points.

    The graph is cut where few values cross, such as between residual blocks, so as to minimize
    what is kept plus what the largest segment needs. A large nested model is cut in its turn.
    Each segment runs once more in the backward pass, as in `recompute_grad` and within its limits.

    The result is a functional model with the same layers, weights, inputs and outputs, so training
    it trains `model`, and weight files fit both. It saves and loads, and is not yet compiled.

    Args:
        model: A functional model, or a Sequential one that is built.

    Returns:
        A `keras.Model`.

    Raises:
        TypeError: If `model` is neither functional nor a built Sequential, or has its own `call`,
            training step or weights beyond those of its graph.

    Examples:
        >>> dense = keras.layers.Dense(1, kernel_initializer="ones")
        >>> recompute_model(keras.Sequential([keras.Input((2,)), dense]))(np.array([[1.0, 2.0]]))
        [[3.000]]
    """
    if graph_of(model) is None:
        raise TypeError(
            "`model` must be a functional model, or a Sequential one that is built, with no code "
            "or weights beyond its graph. In a subclass, wrap the blocks in `Recompute`. "
            f"Received: model={model!r}"
        )
    return RecomputedModel.sharing(model)
