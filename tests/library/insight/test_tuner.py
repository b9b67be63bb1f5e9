import keras
import numpy as np
import pytest

import layers_lib as ll

ONES = np.ones((5, 1))


def fit(callback, at_once=1, **options):
    model = keras.Sequential([keras.layers.Dense(1)])
    model.compile("sgd", "mse", steps_per_execution=at_once)
    options = {"validation_data": (ONES, ONES), "epochs": 4, "batch_size": 1} | options
    return model.fit(ONES, 2 * ONES, callbacks=callback, verbose=0, **options)


def reporter(stop_at=None):
    reports = {}
    return reports, lambda value, step: reports.update({step: value}) or step == stop_at


def test_each_epoch_is_reported_until_it_is_told_to_stop():
    reports, report = reporter(stop_at=3)
    callback = ll.TunerCallback(report)
    assert list(fit(callback).history["val_loss"]) == [reports[1], reports[2], reports[3]]
    assert callback.stopped
    fit(callback, epochs=2)
    assert not callback.stopped


@pytest.mark.parametrize(("at_once", "steps"), [(1, [3, 6, 9]), (2, [4, 7, 9])])
def test_steps_are_counted_over_epochs(at_once, steps):
    reports, report = reporter(stop_at=9)
    history = fit(ll.TunerCallback(report, "loss", update_freq=3), at_once)
    assert list(reports) == steps
    assert int(history.model.optimizer.iterations) == 9
    assert reports[9] == history.history["loss"][-1]


def test_epochs_without_validation_are_left_out():
    reports, report = reporter()
    fit(ll.TunerCallback(report), validation_freq=2)
    assert list(reports) == [2, 4]


def test_what_the_reporter_raises_passes_through():
    with pytest.raises(ZeroDivisionError):
        fit(ll.TunerCallback(lambda value, step: value / 0, "loss", update_freq=1))


def test_a_trial_that_ends_before_its_first_validation_is_no_error():
    reports, report = reporter()
    stop = ll.TunerCallback(lambda value, step: True, "loss")
    history = fit([ll.TunerCallback(report), stop], validation_freq=4)
    assert history.epoch == [0] and not reports
