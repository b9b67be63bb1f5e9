"""SmolLM2-135M in float32, on the backend that `KERAS_BACKEND` names, beside Transformers.

`--work=hub_decoding` and `--work=hub_training` need KerasHub, and so `requirements-hub.txt`.
The sides take turns in one process. For memory, each has a process of its own.
"""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from absl import app, flags
from keras import ops

import layers_lib as ll
from benchmarks import records, resident
from benchmarks.backends.steps import training_step
from layers_lib.examples import language_model

Step = Callable[[], Any]

_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TOKENS = np.random.default_rng(0).integers(3, 49_152, size=(1, 2049), dtype=np.int32)
_GENERATED = 32


def _folder() -> Any:
    return language_model.fetched(_NAME, ["*.json", "model.safetensors"])


def _transformers() -> tuple[Any, Any]:
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(_folder(), dtype=torch.float32)
    return model, torch.tensor(_TOKENS[:, :-1]).long()


def our_training() -> Step:
    model = language_model.load_model(_folder())

    def nats(unused: Any, tokens: Any, labels: Any) -> Any:
        return model((tokens, None, labels), training=True)

    inputs = [0.0, _TOKENS[:, :-1], _TOKENS[:, 1:]]
    return training_step(nats, inputs, model.variables, mean=True).run


def checkpointed_transformers() -> Step:
    model, tokens = _transformers()
    model.train().gradient_checkpointing_enable()

    def step() -> None:
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        model.zero_grad()

    return step


def our_decoding() -> Step:
    generate = language_model.generator(language_model.load_model(_folder()), 0, 1)
    return lambda: list(generate([1], _GENERATED, 0))


def transformers_decoding() -> Step:
    model, tokens = _transformers()
    lengths = {"min_new_tokens": _GENERATED, "max_new_tokens": _GENERATED}
    return lambda: model.generate(tokens[:, :1], do_sample=False, **lengths)


def reading_the_weights() -> Step:
    """The faster of two libraries' products of a vector with one matrix of the weights' size."""
    import torch

    matrix = np.ones((134_515_008 // 576, 576), np.float32)
    products = [lambda x=x: x @ x[0] for x in (matrix, torch.from_numpy(matrix))]
    fastest = min(products, key=lambda product: _median_seconds([product]))
    return lambda: [fastest() for _ in range(_GENERATED)]


def keras_hub_decoding() -> Step:
    """A backbone of SmolLM2's sizes. The time does not depend on the weights' values."""
    import keras_hub

    backbone = keras_hub.models.LlamaBackbone(49_152, 30, 9, 576, 1536, 3, tie_word_embeddings=True)
    model = keras_hub.models.LlamaCausalLM(backbone)
    model.compile(sampler="greedy")
    prompt = {
        "token_ids": _TOKENS[:, : _GENERATED + 1],
        "padding_mask": np.eye(1, _GENERATED + 1) > 0,
    }
    return lambda: model.generate(prompt, stop_token_ids=None)


def _distilgpt2(wrap: Callable[[Any], Any]) -> Step:
    """A step of `fit` on 2 rows of 512 tokens, with the task's own loss, metric and optimizer."""
    import keras_hub

    model = keras_hub.models.GPT2CausalLM.from_preset(
        "hf://distilbert/distilgpt2", preprocessor=None
    )
    trained, rows = wrap(model), _TOKENS[0, :1026].reshape(2, 513)
    x = {"token_ids": rows[:, :-1], "padding_mask": ops.ones((2, 512), "int32")}
    return lambda: trained.train_on_batch(x, rows[:, 1:])


def plain_fit() -> Step:
    return _distilgpt2(lambda model: model)


def low_memory_trainer() -> Step:
    return _distilgpt2(ll.low_memory_trainer)


WORKS = {
    "training": [checkpointed_transformers, our_training],
    "decoding": [transformers_decoding, our_decoding, reading_the_weights],
    "hub_decoding": [keras_hub_decoding, our_decoding],
    "hub_training": [plain_fit, low_memory_trainer],
}
_WORKS = flags.DEFINE_multi_enum("work", ["training", "decoding"], list(WORKS), "What to measure.")


def _median_seconds(steps: Sequence[Step]) -> list[float]:
    def timed(step: Step) -> float:
        start = time.perf_counter()
        step()
        return time.perf_counter() - start

    for step in steps:
        step()
    rounds: list[list[float]] = []
    while len(rounds) < 5 and sum(map(sum, rounds)) < 25:
        rounds.append([*map(timed, steps)])
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def _seconds(work: str) -> list[float]:
    return _median_seconds([make() for make in WORKS[work]])


def _mib(make: Callable[[], Step]) -> float:
    (step := make())()
    return resident.peak_mib(step, readings=1)


def _rows() -> Iterator[records.Row]:
    for work in _WORKS.value:
        with resident.new_process(for_memory=False) as timing:
            times = timing(_seconds, work)
        for make, seconds in zip(WORKS[work], times, strict=True):
            mib = rate = None
            if work.endswith("decoding"):
                rate = _GENERATED / seconds
            else:
                with resident.new_process(for_memory=True) as reading:
                    mib = reading(_mib, make)
            figures = {"seconds": seconds, "MiB": mib, "tokens a second": rate}
            yield {"work": work, "variant": make.__name__, **figures}


if __name__ == "__main__":
    app.run(lambda _: records.report(_rows()))
