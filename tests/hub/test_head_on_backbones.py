"""The head on KerasHub's backbones, which make their own embeddings."""

import copy

import keras
import numpy as np
import pytest

import layers_lib as ll

keras_hub = pytest.importorskip(
    "keras_hub", reason="needs: pip install -r requirements-hub.txt, or run `make test-install`"
)

SIZES = {"vocabulary_size": 20, "num_layers": 1, "hidden_dim": 8, "intermediate_dim": 8}
HEADS = {"num_query_heads": 2, "num_key_value_heads": 1}
BACKBONES = {
    "gpt2": lambda: keras_hub.models.GPT2Backbone(**SIZES, num_heads=2, max_sequence_length=4),
    "llama": lambda: keras_hub.models.LlamaBackbone(**SIZES, **HEADS),
    "gemma": lambda: keras_hub.models.GemmaBackbone(
        **SIZES, **HEADS, head_dim=4, final_logit_soft_cap=0.5
    ),
}
TOKENS = keras.ops.array([[3, 1, 19, 0]], "int32")


def run(backbone, tokens):
    return backbone({"token_ids": tokens, "padding_mask": keras.ops.not_equal(tokens, 0)})


def functional(backbone, head):
    tokens = keras.Input((4,), dtype="int32")
    hidden = run(backbone, tokens)
    return keras.Model(tokens, [head(hidden), head(hidden, tokens)])


@keras.saving.register_keras_serializable("test_head_on_backbones")
class HeadFirst(keras.Model):
    def __init__(self, backbone, head, **kwargs):
        super().__init__(**kwargs)
        self.head, self.trunk = head, backbone

    def call(self, tokens):
        hidden = run(self.trunk, tokens)
        return [self.head(hidden), self.head(hidden, tokens)]

    def get_config(self):
        return super().get_config() | {"head": self.head, "backbone": self.trunk}

    @classmethod
    def from_config(cls, config):
        return cls(**keras.saving.deserialize_keras_object(config))


@pytest.mark.filterwarnings("ignore:.*quantize")
@pytest.mark.parametrize(
    ("name", "outer", "mode"),
    [
        ("gpt2", HeadFirst, None),
        ("gemma", functional, None),
        ("llama", functional, "int8"),
        ("gemma", HeadFirst, "int4"),
    ],
)
def test_head_gives_the_backbones_logits_and_stays_tied(name, outer, mode):
    backbone = BACKBONES[name]()
    model = outer(backbone, ll.CrossEntropyHead(20, embedding=backbone.token_embedding))
    model(TOKENS)
    if mode:
        model.quantize(mode)
    again = copy.deepcopy(model)
    assert len(again.weights) == len(model.weights)
    np.testing.assert_array_equal(
        *(run(each.get_layer(backbone.name), TOKENS) for each in (model, again))
    )
    for each in (model, again):
        own = each.get_layer(backbone.name)
        due = own.token_embedding(run(own, TOKENS), reverse=True)
        logits, losses = each(TOKENS)
        np.testing.assert_allclose(logits, due, atol=1e-6)
        np.testing.assert_allclose(losses[0, :3], ll.cross_entropy(TOKENS, due)[0, :3], rtol=1e-5)
