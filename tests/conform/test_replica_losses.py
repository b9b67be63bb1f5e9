"""`replicas` holds means and statistics to the real positions of the whole batch."""

import keras
import numpy as np
import pytest
import shared_batches
import tensorflow as tf

import layers_lib as ll
from layers_lib.normalization import templates


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "spec", "saying"),
    [
        (shared_batches.MeanOfMeans, "CrossEntropyLoss", "Added over the replicas"),
        (shared_batches.OnlyTheValueIsPooled, "CrossEntropyLoss", "gradient"),
        (shared_batches.HeadAddsItsOwnMean, "CrossEntropyHead", "added losses"),
    ],
)
def test_a_mean_of_means_is_caught(judge, target, spec, saying):
    result = judge(spec, "replicas", target)
    assert result.status == "failed"
    assert saying in result.message


@pytest.mark.slow
@pytest.mark.parametrize(
    ("norm", "saying"),
    [
        (keras.layers.BatchNormalization, "The output"),
        (shared_batches.SynchronizedWithoutMasks, "The output"),
        (shared_batches.GradientStaysHome, "gradient"),
        (shared_batches.StateStaysHome, "moving_mean"),
    ],
)
def test_statistics_of_one_replica_are_caught(judge, norm, saying, monkeypatch):
    monkeypatch.setitem(templates._NORMS, "batch", norm)
    result = judge("ConvBlock", "replicas", ll.ConvBlock)
    assert result.status == "failed"
    assert saying in result.message


@pytest.mark.parametrize(
    ("target", "status"), [(shared_batches.PooledSum, "passed"), (shared_batches.OwnSum, "failed")]
)
def test_an_output_of_the_whole_batch(judge, target, status):
    found = judge("SumOfSquares", "replicas", target, spec_path=shared_batches.__file__)
    assert found.status == status, found.message


def test_a_loss_that_couples_examples_may_be_each_replicas_own(judge):
    assert judge("Spread", "replicas", spec_path=shared_batches.__file__).status == "passed"


@pytest.mark.parametrize(
    ("kind", "due"), [(ll.CrossEntropyLoss, 1.75), (shared_batches.MeanOfMeans, 2.5)]
)
def test_shares_with_losses_of_four_and_of_three_ones(kind, due, mirrored):
    labels = tf.constant([[0, -1, -1], [0, 0, 0]])
    logits = tf.constant([[[0, np.log(np.expm1(nats))]] * 3 for nats in (4, 1)], tf.float32)

    def step():
        replica = tf.distribute.get_replica_context().replica_id_in_sync_group
        return kind(ignore_class=-1)(labels[replica], logits[replica])

    np.testing.assert_allclose(mirrored.reduce("sum", mirrored.run(step), None), due, rtol=1e-6)
