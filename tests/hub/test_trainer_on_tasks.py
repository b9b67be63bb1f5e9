"""`low_memory_trainer` on KerasHub's language models."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import layers_lib as ll

keras_hub = pytest.importorskip(
    "keras_hub", reason="needs: pip install -r requirements-hub.txt, or run `make test-install`"
)

TOKENS = np.random.default_rng(0).integers(1, 20, size=(4, 7), dtype=np.int32)
REAL = np.arange(6) < np.array([[6], [3], [5], [6]])


def llama(lora):
    backbone = keras_hub.models.LlamaBackbone(20, 2, 2, 8, 8, 1, dropout=0.1)
    if lora:
        backbone.enable_lora(2)
    data = {"token_ids": TOKENS[:, :-1], "padding_mask": REAL}
    return keras_hub.models.LlamaCausalLM(backbone), {
        "x": data,
        "y": TOKENS[:, 1:],
        "sample_weight": REAL,
    }


def distilgpt2(lora):
    model = keras_hub.models.GPT2CausalLM.from_preset("hf://distilbert/distilgpt2")
    model.preprocessor.sequence_length = 8
    if lora:
        model.backbone.enable_lora(2)
    texts = ["It was a dark night.", "Hello.", "One, two, three", "So it goes.", "Yes.", "No."]
    return model, {"x": texts[:4], "validation_data": (texts[4:],)}


@pytest.mark.parametrize(("task", "lora"), [(llama, False), (llama, True), (distilgpt2, True)])
def test_its_steps_are_the_plain_ones(task, lora):
    histories, changes = [], []
    for wrap in (ll.low_memory_trainer, lambda model: model):
        keras.utils.set_random_seed(0)
        model, data = task(lora)
        model.compile(keras.optimizers.SGD(0.1))
        before = [weight.numpy() for weight in model.trainable_weights]
        histories.append(wrap(model).fit(**data, batch_size=2, shuffle=False, verbose=0).history)
        changes.append(
            [w.numpy() - old for w, old in zip(model.trainable_weights, before, strict=True)]
        )
    assert histories[0] == {k: pytest.approx(v, 1e-4) for k, v in histories[1].items()}
    assert "sparse_categorical_accuracy" in histories[0]
    largest = max(abs(change).max() for change in changes[1])
    for found, due in zip(*changes, strict=True):
        np.testing.assert_allclose(found, due, 0, 1e-3 * largest)
    assert largest > 1e-5


def test_the_task_still_works_and_a_dataset_is_taken():
    model, data = llama(lora=False)
    trainer, batches = (
        ll.low_memory_trainer(model),
        tf.data.Dataset.from_tensor_slices((*data.values(),)),
    )
    assert trainer.evaluate(batches.batch(4), verbose=0) == pytest.approx(
        model.test_on_batch(**data), 1e-5
    )
    assert trainer.predict_on_batch(data["x"]).shape == (4, 6, 20)
