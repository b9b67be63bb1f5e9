"""The law that a wrapper stands in for its one block: in a model, in files and as an object."""

import inspect
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np

from layers_conform.frameworks.keras.laws import probes
from layers_conform.trial import Trial

_SHAPE = (None, 4, 6)


def stands_in(trial: Trial) -> None:
    arguments = trial.spec.declared.probes
    assert arguments is not None

    def wrap(block: Any, **keras_options: Any) -> Any:
        return trial.target(**arguments(lambda: block), **keras_options)

    trial.case = "a block with weights of its own and sublayers, wrapped and plain"
    trial.cases += 1
    _same_attributes(trial, wrap)
    _takes_keras_options(trial, wrap)
    _same_interface(trial, wrap)
    _same_files(trial, wrap)
    _stays_shared(trial, wrap)
    if inspect.isclass(kind := trial.target.implementation) and not trial.target.arguments:
        subclass = type("Subclass", (kind,), {})
        made = subclass(**arguments(lambda: probes.Block(trial.seed)))
        trial.require(isinstance(made, subclass), f"A subclass makes a {type(made).__name__}.")


def _same_attributes(trial: Trial, wrap: Callable[[Any], Any]) -> None:
    block = probes.MaskedBlock(trial.seed)
    block.trainable = False
    wrapper = wrap(block)

    def require_same(*names: str) -> None:
        for name in names:
            found, due = getattr(wrapper, name), getattr(block, name)
            trial.require(found == due, f"The wrapper's `{name}` is {found!r}, not {due!r}.")

    require_same("name", "trainable", "dtype_policy", "supports_masking", "dense", "seed")
    trial.require(not block.trainable, "Wrapping unfroze the block.")
    trial.require(not hasattr(wrapper, "absent"), "The wrapper has an attribute of any name.")
    block._private_note = 1
    trial.require(not hasattr(wrapper, "_private_note"), "It has the block's private attributes.")
    wrapper._own_note = 1
    trial.require(not hasattr(block, "_own_note"), "Its private attributes go to the block.")
    for holder, values in [
        (wrapper, {"trainable": True, "seed": 1, "dtype_policy": "float64"}),
        (block, {"trainable": False, "seed": 2, "dtype_policy": "float32"}),
    ]:
        for name, value in values.items():
            setattr(holder, name, value)
            found = getattr(block, name)
            trial.require(getattr(found, "name", found) == value, f"Setting `{name}` is lost.")
            require_same(name)


def _takes_keras_options(trial: Trial, wrap: Callable[..., Any]) -> None:
    block = probes.Block(trial.seed)
    wrapper = wrap(block, name="own", trainable=False, dtype="float32", activity_regularizer=None)
    trial.require(wrapper.name == "own" != block.name, "A `name` is not the wrapper's own.")
    trial.require(not block.trainable, "`trainable=False` does not freeze the block.")
    trial.require(not wrapper.supports_masking, "It supports masking, and its block does not.")
    wrapper.supports_masking = True
    trial.require(not block.supports_masking, "A setting of Keras's own goes to the block.")
    block = keras.layers.Dense(2, dtype="mixed_float16", trainable=False)
    for wrapper in (wrap(block), wrap(block, trainable=False)):
        copy = type(wrapper).from_config(wrapper.get_config())
        settings = copy.dtype_policy.name, copy.trainable
        trial.require(settings == ("mixed_float16", False), f"Its config gives {settings}.")


def _same_interface(trial: Trial, wrap: Callable[[Any], Any]) -> None:
    called = wrap(probes.Block(trial.seed))
    called(np.ones((2, *_SHAPE[1:]), "float32"))
    trial.require(called.built, "A call leaves the wrapper unbuilt.")
    block = probes.MaskedBlock(trial.seed)
    wrapper = wrap(block)
    wrapper.build(_SHAPE)
    trial.require(block.built, "Building the wrapper does not build the block.")
    kernel = block.kernel
    wrap(block).build(_SHAPE)
    trial.require(block.kernel is kernel, "Building the wrapper builds a built block again.")
    shape = wrapper.compute_output_shape(input_shape=_SHAPE)
    trial.require(tuple(shape) == _SHAPE, f"`compute_output_shape` gives {shape}.")
    inputs = np.random.default_rng(trial.seed).normal(size=(2, *_SHAPE[1:])).astype("float32")
    mask = np.arange(_SHAPE[1]) < np.array([[1], [3]])
    with trial.circumstance("with every argument given by keyword"):
        found, due = (
            layer(inputs=inputs, mask=keras.ops.array(mask)) for layer in (wrapper, block)
        )
        trial.close("The output", trial.framework.array(found), trial.framework.array(due), 1e-5)
        shape = wrapper(inputs=keras.Input(batch_shape=_SHAPE)).shape
        trial.require(shape == _SHAPE, f"The symbolic output has the shape {shape}.")
    passed_on = wrapper.compute_mask(inputs, mask)
    trial.require(np.array_equal(passed_on, mask), f"`compute_mask` gives {passed_on}.")


def _same_files(trial: Trial, wrap: Callable[[Any], Any]) -> None:
    def model(around: Callable[[Any], Any]) -> Any:
        blocks = [probes.Block(trial.seed), keras.layers.Dense(2), keras.layers.Dense(2)]
        blocks.append(keras.layers.TimeDistributed(keras.layers.Dense(2)))  # It has a `.layer`.
        blocks.append(keras.Sequential([keras.layers.Dense(2)]))
        blocks[0]._private_part = keras.layers.Dense(1)  # Keras saves these too.
        blocks[0]._private_part.build(_SHAPE)
        return keras.Sequential([keras.Input(batch_shape=_SHAPE), *map(around, blocks)])

    rng = np.random.default_rng(trial.seed)
    plain, wrapped, twice = map(model, (lambda x: x, wrap, lambda block: wrap(wrap(block))))
    for source, destination in ((plain, wrapped), (wrapped, twice), (twice, plain)):
        source.set_weights([rng.normal(size=weight.shape) for weight in source.weights])
        with tempfile.TemporaryDirectory() as folder:
            source.save_weights(path := Path(folder, "model.weights.h5"))
            destination.load_weights(path)
        for found, due in zip(destination.weights, source.weights, strict=True):
            trial.close(f"From a .weights.h5 file, {found.name}", found.numpy(), due.numpy(), 0)


def _stays_shared(trial: Trial, wrap: Callable[..., Any]) -> None:
    block, inputs = keras.layers.Dense(_SHAPE[-1]), keras.Input(batch_shape=_SHAPE)
    model = keras.Model(inputs, wrap(block, name="second")(wrap(block, name="first")(inputs)))
    names = [layer.name for layer in model.layers[1:]]
    trial.require(names == ["first", "second"], f"A model of two wrappers has the layers {names}.")
    kind = trial.target.implementation
    with tempfile.TemporaryDirectory() as folder:
        model.save(path := Path(folder, "model.keras"))
        count = len(keras.saving.load_model(path, {kind.__name__: kind}).weights)
    trial.require(count == len(block.weights), "A block in two wrappers loads as two blocks.")
