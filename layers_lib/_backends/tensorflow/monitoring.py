"""Copies the gradients that a training step gives its optimizer, when asked to."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from layers_lib._backends.tensorflow import private
from layers_lib._core.dtypes import wide_dtype
from layers_lib._core.tensors import as_tensor
from layers_lib._core.wrapping import method_replaced


class Capture:
    """A second training function for a compiled model, which can keep a step's gradients.

    The choice is a variable that the step reads, so one trace serves every step.
    """

    def __init__(self, model: Any) -> None:
        self.model, self.stock_function = model, model.train_function
        self.logs_here = model.distribute_strategy.extended.should_save_summary
        self._is_on = False
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._seen: dict[int, None] = {}
        with model.distribute_strategy.scope():
            self._switch = tf.Variable(False, trainable=False)
            for variable in model.trainable_variables:
                self._copy_for(variable)
        model.make_train_function(force=True)
        self._function, model.train_function = model.train_function, self.stock_function

    def run(self, iterator: Any, *, keep: bool) -> Any:
        """Does what the model's own training function does."""
        if keep != self._is_on:
            self._switch.assign(keep)
            self._is_on = keep
        with self._listening(self.model.optimizer):
            return self._function(iterator)

    def kept(self) -> tuple[list[Any], list[Any]]:
        """Returns the last gradients that were kept, summed over replicas, and their variables."""
        pairs = [self._copies[key] for key in self._seen]
        return [copy.read_value() for _, copy in pairs], [variable for variable, _ in pairs]

    def _copy_for(self, variable: Any) -> Any:
        if id(variable) not in self._copies:
            with tf.init_scope():  # Each replica writes its own, and reading sums them.
                copy = tf.Variable(
                    tf.zeros(variable.shape, wide_dtype(variable.dtype)),
                    trainable=False,
                    synchronization=tf.VariableSynchronization.ON_READ,
                    aggregation=tf.VariableAggregation.SUM,
                )
            self._copies[id(variable)] = variable, copy
        return self._copies[id(variable)][1]

    def _listening(self, optimizer: Any) -> contextlib.AbstractContextManager[None]:
        stock: Callable[..., Any] = optimizer.apply

        @tf.autograph.experimental.do_not_convert
        def apply(grads: Any, trainable_variables: Any = None) -> Any:
            given = trainable_variables is not None
            variables = list(trainable_variables) if given else self.model.trainable_variables
            self._keep(grads, variables, optimizer)
            return stock(grads, variables if given else None)

        return method_replaced(optimizer, "apply", apply)

    def _keep(self, gradients: Sequence[Any], variables: Sequence[Any], optimizer: Any) -> None:
        pairs = [(g, v) for g, v in zip(gradients, variables, strict=True) if g is not None]
        self._seen |= dict.fromkeys(id(variable) for _, variable in pairs)
        copies = [self._copy_for(variable) for _, variable in pairs]

        def assign() -> None:
            scale = optimizer.scale_loss(tf.ones(()))
            for (gradient, _), copy in zip(pairs, copies, strict=True):
                copy.assign(as_tensor(gradient, copy.dtype) / tf.cast(scale, copy.dtype))

        tf.cond(self._switch, assign, lambda: None)


def summed(gradient: Any) -> Any:
    """Returns the dense sum over replicas, inside `strategy.run` or of what it returned."""
    if isinstance(gradient, tf.distribute.DistributedValues):
        if not tf.distribute.has_strategy():
            raise ValueError(
                "`gradients` are those of several replicas. Call `log` inside `strategy.scope()`."
            )
        gradient = tf.distribute.get_strategy().reduce("sum", gradient, axis=None)
    replicas, dense = tf.distribute.get_replica_context(), tf.convert_to_tensor(gradient)
    several = replicas is not None and replicas.num_replicas_in_sync > 1
    return replicas.all_reduce("sum", dense) if several else dense


def on_the_chief(write: Callable[..., None], tensors: Sequence[Any]) -> None:
    """Calls `write` on the values of `tensors`, in one replica of one worker."""
    if private.in_xla_context():
        raise ValueError(
            "XLA cannot write files. Return `gradients` from the compiled function, and call "
            "`log` outside it."
        )
    replicas = tf.distribute.get_replica_context()
    is_first = replicas is None or not tf.get_static_value(replicas.replica_id_in_sync_group)
    if is_first and tf.distribute.get_strategy().extended.should_save_summary:
        tf.numpy_function(write, [tf.convert_to_tensor(x) for x in tensors], [])
