"""A JAX function, or a Flax NNX or Equinox module, set up for one case."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from layers_conform.errors import UsageError
from layers_conform.frameworks.jax.modules import Library, library_of, name_of
from layers_conform.seam import snippets
from layers_conform.seam.native import Held, NativeSubject
from layers_conform.seam.subject import Tensors, Variable, parameters_of
from layers_specs import Array

_KEY_NAMES = ("key", "rng", "seed")


def _is_float(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jnp.floating)


def _leaves(tree: Any) -> dict[str, Any]:
    return {name_of(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def _replaced(tree: Any, values: Mapping[str, Any]) -> Any:
    return jax.tree.map_with_path(lambda path, leaf: values.get(name_of(path), leaf), tree)


def _rngs(seed: int) -> Any:
    from flax import nnx  # Only a constructor of Flax's asks for these.

    return nnx.Rngs(seed)


class JaxSubject(NativeSubject):
    """Between calls it keeps the module's arrays, and how many keys it has given out."""

    noise_source = "a `key` argument, or the module's `rngs`"
    supplied = ("rngs", *_KEY_NAMES)
    _library: Library | None = None
    _held: Any = ()

    def reseed(self) -> None:
        self._calls: Any = np.int32(0)
        self._initial_state = self.tree()

    def is_module(self, value: Any) -> bool:
        return library_of(value) is not None

    def _module(self) -> Any:
        # In float32 whatever the policy, so that it draws and rounds the same constants.
        with jax.enable_x64(False):
            module = self.made(rngs=lambda: _rngs(self.seed), key=lambda: jax.random.key(self.seed))
        self.adopt_module(module)
        return module

    def adopt_module(self, module: Any) -> None:
        self._library = library_of(module)
        if self._library is None:
            kind = f"{type(module).__module__}.{type(module).__name__}"
            raise UsageError(f"The target makes a {kind}, not a Flax NNX or Equinox module.")
        dtype = self.policy.numpy_dtype
        self._held = jax.tree.map(
            lambda leaf: jnp.asarray(np.asarray(leaf).astype(dtype)) if _is_float(leaf) else leaf,
            self._library.split(module),
        )
        self.remember_state()

    def module(self) -> Any:
        """The module as it is now."""
        assert self._library
        return self._library.merge(self._held)

    def decoder(self) -> Any:
        assert self._library
        return self._library.in_mode(self._held, False)

    def weights(self) -> list[Variable]:
        assert self._library
        trainable = self._library.trainable(self._held)

        def assign(name: str, value: Array) -> None:
            self._held = _replaced(self._held, {name: jnp.asarray(value)})

        def variable(name: str, leaf: Any) -> Any:
            read = lambda: np.asarray(_leaves(self._held)[name])  # noqa: E731
            write = functools.partial(assign, name)
            return Held(name, leaf.shape, leaf.dtype.name, name in trainable, read, write)

        return [variable(n, leaf) for n, leaf in _leaves(self._held).items() if _is_float(leaf)]

    def trainable(self) -> Tensors:
        leaves = _leaves(self._held)
        return {key: leaves[v.name] for key, v in self.variables.items() if v.trainable}

    def remember_state(self) -> None:
        self._initial_state = self.tree()

    def restore_state(self) -> None:
        self.commit(self._initial_state)

    def tree(self) -> Any:
        return self._held, np.array([self.seed, self._calls], np.int32)

    def commit(self, tree: Any) -> None:
        self._held, self._calls = tree[0], np.asarray(tree[1])[1]

    def apply_to(
        self, tree: Any, trainable: Tensors, tensors: Tensors
    ) -> tuple[list[Any], Any, Any]:
        """Returns the outputs, their masks and the new tree, and changes nothing."""
        held = _replaced(tree[0], {self.variables[key].name: v for key, v in trainable.items()})
        outputs, after = self._call((held, tree[1]), self.case.arguments(tensors), tensors)
        flat = self.tensors_only(outputs)
        return flat, [None] * len(flat), after

    def apply(self, tensors: Tensors, *, training: bool | None) -> tuple[list[Any], Any]:
        assert training == self.case.training
        outputs, masks, tree = self.apply_to(self.tree(), {}, tensors)
        self.commit(tree)
        return outputs, masks

    def call_unchanged(self, arguments: dict[str, Any], tensors: Tensors) -> None:
        self._call(self.tree(), arguments, tensors)

    def _keys(self, key: Any) -> dict[str, Any]:
        """A function's optional key turns noise on, so only a sampler is given one."""
        is_wanted = self.object is not None or self.case.spec.declared.random
        parameters = parameters_of(self.callee())
        asked = {n: parameters.get(self.target.name(n) or "") for n in _KEY_NAMES}
        names = [n for n, p in asked.items() if p and (is_wanted or p.default is p.empty)]
        return {name: key() for name in names if name not in self.case.spec.tensors}

    def _call(self, tree: Any, nested: dict[str, Any], tensors: Tensors) -> tuple[Any, Any]:
        (held, counter), training = tree, self.case.training
        keys = self._keys(lambda: jax.random.fold_in(jax.random.key(counter[0]), counter[1]))

        def invoke(module: Any, **extra: Any) -> Any:
            args, kwargs = self.arguments(nested, tensors, training, **keys, **extra)
            return self.invoke(module, *args, **kwargs)

        counter = counter + np.array([0, 1], np.int32) if keys else counter
        if self._library is None:
            return invoke(None), (held, counter)
        outputs, held = self._library.call(held, training, invoke)
        return outputs, (held, counter)

    def source(self, names: Mapping[str, str]) -> tuple[list[str], str]:
        key = f"jax.random.key({self.seed})"
        made_with = {"rngs": f"nnx.Rngs({self.seed})", "key": key}
        lines, call = self._source(names, made_with, **self._keys(lambda: snippets.Code(key)))
        if self._library is None:
            return lines, call
        values = {}
        for name, variable in self.variables.items():
            value = snippets.literal(self.arranged(name, self.case.values[name]))
            values[variable.name] = f"jnp.array({value}, {variable.dtype!r})"
        return lines + self._library.source(values, self.case.training), call
