"""Checks second derivatives in a graph, around one, and in forward mode."""

from typing import Any

import tensorflow as tf

from layers_conform.cases.case import Values
from layers_conform.cases.reference import declared_gradients
from layers_conform.comparing.curvature import Curvature
from layers_conform.frameworks.tensorflow import tapes
from layers_conform.frameworks.tensorflow.forward_refusals import unless_refused
from layers_conform.frameworks.tensorflow.tapes import to_numpy, weighted_sum
from layers_conform.seam.framework import COTANGENT
from layers_conform.seam.subject import Tensors
from layers_conform.trial import Trial


def check(trial: Trial) -> None:
    ways = {
        "in forward mode": _forward_over_reverse,
        "in a graph": _in_a_graph,
        "with tapes outside a traced call": _around_a_graph,
    }
    for words, way in ways.items():
        with trial.circumstance(words):
            trial.for_cases(1, lambda case, way=way: way(Curvature(trial, case)))  # type: ignore[misc]


def _around_a_graph(curvature: Curvature) -> None:
    subject = curvature.subject
    apply = tf.function(subject.apply)
    curvature.compare_all(
        tapes.penalty_gradients(subject, curvature.penalty, subject.tensors(), apply)
    )


def _forward_over_reverse(curvature: Curvature) -> None:
    """As a Hessian-vector product is taken."""
    subject, penalty = curvature.subject, curvature.penalty
    for key in curvature.smooth:
        tensors = subject.tensors()
        sources = tapes.penalty_sources(subject, tensors)
        tangent = tf.constant(curvature.outer.get(key, 1.0), sources[key].dtype)
        subject.restore_state()
        with unless_refused(curvature.trial):
            with tf.autodiff.ForwardAccumulator(sources[key], tangent) as accumulator:
                value = tapes.penalty_value(
                    subject, penalty, tensors, sources[COTANGENT], subject.apply
                )
            slope = accumulator.jvp(value, unconnected_gradients="zero")
            curvature.compare([key], to_numpy(slope))
    curvature.trial.note_compared()  # A refusal need not be repeated on further cases.


def _in_a_graph(curvature: Curvature) -> None:
    subject, penalty, case = curvature.subject, curvature.penalty, curvature.case
    differentiate = tf.function(
        lambda x: tapes.penalty_gradients(subject, penalty, x, subject.apply)
    )
    curvature.compare_all(differentiate(subject.tensors()))
    moving = {key: curvature.outer[key] for key in curvature.keys if key in curvature.smooth}

    @tf.function
    def pushed_twice(tensors: Tensors) -> list[Any]:
        sources = subject.sources(tensors)

        def accumulator(ways: Values) -> Any:
            tangents = [tf.constant(way, sources[key].dtype) for key, way in ways.items()]
            return tf.autodiff.ForwardAccumulator([sources[key] for key in ways], tangents)

        with accumulator(moving) as second:
            with accumulator(penalty.inner) as first:
                outputs, _ = subject.apply(tensors, training=case.training)
            slopes = first.jvp(outputs, unconnected_gradients="zero")
        return list(second.jvp(slopes, unconnected_gradients="zero"))

    # In a graph, TensorFlow's forward mode ignores a gradient that is not the derivative.
    if moving and not declared_gradients(case, curvature.noise, penalty.cotangents):
        subject.restore_state()
        with (
            curvature.trial.circumstance("in nested forward mode"),
            unless_refused(curvature.trial),
        ):
            cotangents = [*map(tf.constant, penalty.cotangents)]
            curvature.compare(
                [*moving], to_numpy(weighted_sum(pushed_twice(subject.tensors()), cotangents))
            )
