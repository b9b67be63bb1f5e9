"""Loads a Llama, Mistral, Qwen3 or Mixtral checkpoint into our layers, to generate or fine-tune.

    python -m layers_lib.examples.language_model --output_dir=DIR --prompt="Once upon a time"
    python -m layers_lib.examples.language_model --output_dir=DIR --text=FILE

The first writes sample.txt. The second writes a checkpoint that Transformers loads, curves.png and
metrics.json. Run it again to resume.
"""

import dataclasses
import functools
import itertools
import json
import math
import shutil
import types
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import keras
import ml_dtypes
import numpy as np
from absl import flags
from absl.flags import FLAGS
from keras import ops

import layers_lib as ll
from layers_lib.examples import harness
from layers_lib.examples.harness import ExampleError

Array = np.ndarray[Any, Any]

IGNORED = -1
BURST = 8  # Tokens for each call of the compiled loop.


def define_flags() -> None:
    harness.define_flags(epochs=4, train_examples=16, batch_size=1, learning_rate=1e-4)
    flags.DEFINE_string(
        "model", "HuggingFaceTB/SmolLM2-135M-Instruct", "A folder, or a name on Hugging Face."
    )
    flags.DEFINE_string("prompt", None, "The text to continue, with no chat template.")
    flags.DEFINE_integer("generate", 64, "The most tokens to add to --prompt.", 1)
    flags.DEFINE_float("temperature", 0.7, "0 takes the likeliest token each time.", 0, 1e6)
    flags.DEFINE_float("top_p", 0.9, "The share of the probability to draw from.", 1e-6, 1)
    flags.DEFINE_integer("top_k", None, "Draws only from so many of the likeliest tokens.", 1)
    flags.DEFINE_string("text", None, "A text file to fine-tune on.")
    flags.DEFINE_string("separator", "\n\n", "What stands between the documents of --text.")
    flags.DEFINE_integer("length", 512, "Tokens in a row of packed documents.", 2)


# The checkpoint's files.

SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
)
# The options that each family has, and what Transformers takes them for when they are left out.
SHARED: dict[str, Any] = {
    "head_dim": None,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
    "rope_scaling": None,
    "rope_parameters": None,
    "attention_dropout": 0.0,
    "tie_word_embeddings": False,
    "eos_token_id": 2,
    "quantization_config": None,
}
MISTRAL = SHARED | {"num_key_value_heads": 8, "max_position_embeddings": 131_072}
FAMILIES = {
    "llama": SHARED
    | {"num_key_value_heads": None, "max_position_embeddings": 2048}
    | {"attention_bias": False, "mlp_bias": False},
    "mistral": MISTRAL | {"sliding_window": 4096},
    "mixtral": MISTRAL
    | {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": None}
    | {"num_local_experts": 8, "num_experts_per_tok": 2}
    | {"output_router_logits": False, "router_aux_loss_coef": 0.001},
    "qwen3": SHARED
    | {"num_key_value_heads": 32, "head_dim": 128, "max_position_embeddings": 32_768}
    | {"attention_bias": False, "eos_token_id": None, "layer_types": None}
    | {"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28},
}
# Options that are implemented for one value alone.
FIXED = {
    "attention_bias": False,
    "mlp_bias": False,
    "sliding_window": None,
    "partial_rotary_factor": 1,
}
FIXED |= {"rope_interleaved": False, "router_jitter_noise": 0}
# Of a `quantization_config`: 8-bit floats with a scale for each block. The file shows the rest.
FP8 = {"quant_method": ["fp8"], "activation_scheme": ["dynamic"], "expert_dtype": ["fp8"]}
FP8 |= {"fmt": ["e4m3", "e5m2"], "scale_fmt": ["float", "ue8m0"]}
OF_FP8 = {"dequantize", "ignored_layers", "modules_to_convert", "modules_to_not_convert"}
EIGHT_BITS = {
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
}
# Those that change no logit.
NOTES = {"model_type", "architectures", "_name_or_path", "transformers_version", "is_llama_config"}
NOTES |= {"transformers.js_config", "dtype", "torch_dtype", "bos_token_id", "pad_token_id"}
NOTES |= {"initializer_range", "use_cache", "pretraining_tp", "unsloth_fixed", "unsloth_version"}
NOTES |= {"_attn_implementation_autoset"}
# Of generation_config.json. The flags stand for those of sampling and length.
OF_GENERATION = {"_from_model_config", "eos_token_id", "max_length", "max_new_tokens"}
OF_GENERATION |= {"do_sample", "temperature", "top_k", "top_p"}
OFF_AT_ONE = {"repetition_penalty", "encoder_repetition_penalty", "length_penalty", "typical_p"}
OFF_AT_ONE |= {"num_beams", "num_beam_groups", "num_return_sequences"}
OF_A_SAMPLE = ["prompt", "generate", "temperature", "top_p", "top_k"]
TIED = {"model.embed_tokens.weight", "lm_head.weight"}  # A tied checkpoint has either, or both.
ACTIVATIONS = {"silu": "silu", "swish": "silu", "relu": "relu", "gelu": "gelu"}
COMPANIONS = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"]
COMPANIONS += ["generation_config.json", "chat_template.jinja"]


def fetched(model: str, patterns: Sequence[str]) -> Path:
    """Returns the checkpoint's folder. For a name, these files of it are downloaded."""
    import huggingface_hub

    if (folder := Path(model).expanduser()).is_dir():
        return folder
    try:
        return Path(huggingface_hub.snapshot_download(model, allow_patterns=list(patterns)))
    except Exception as error:  # Those of the network have no common class with the hub's own.
        raise ExampleError(
            f"--model={model} is no folder, and fetching it failed: {error}"
        ) from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, TypeError, ValueError) as error:
        raise ExampleError(f"Cannot read {path}: {error}") from error


def read_config(folder: Path) -> Any:
    """Returns every option as an attribute. One that it would have to ignore is an error."""
    given = read_json(path := folder / "config.json")
    if str(family := given.get("model_type")) not in FAMILIES:
        raise ExampleError(f"{path} has model_type={family!r}. This reads {', '.join(FAMILIES)}.")
    options = FIXED | FAMILIES[str(family)]
    for name in sorted(given.keys() - {*FAMILIES[str(family)], *SIZES, *NOTES}):
        if name not in FIXED or given[name] != FIXED[name]:
            raise ExampleError(f"{path} has {name}={given[name]!r}, which is not implemented.")
    if missing := [name for name in SIZES if not isinstance(given.get(name), int)]:
        raise ExampleError(f"{path} needs a whole number for {missing[0]}.")
    config = types.SimpleNamespace(**options | given)
    if config.hidden_act not in ACTIVATIONS:
        raise ExampleError(
            f"{path} has hidden_act={config.hidden_act!r}, which is not implemented."
        )
    if config.quantization_config is not None:
        config.quantization_config = fp8_options(config.quantization_config, path)
    return config


def fp8_options(given: Any, path: Path) -> dict[str, Any]:
    options: dict[str, Any] = {"quant_method": None, "weight_block_size": [128, 128]}
    if not isinstance(given, dict):
        raise ExampleError(f"{path} has quantization_config={given!r}, where a mapping is due.")
    options |= given
    for name, value in options.items():
        if name == "weight_block_size":
            sizes = value if isinstance(value, list) else []
            is_known = value is None or [type(n) is int and n > 0 for n in sizes] == [True] * 2
        else:
            is_known = name in OF_FP8 or value in FP8.get(name, [])
        if not is_known:
            raise ExampleError(
                f"{path} has a quantization_config with {name}={value!r}, which is not implemented."
            )
    return options


def rotary_options(config: Any) -> dict[str, Any]:
    scaling = dict(config.rope_scaling or config.rope_parameters or {})
    base, older_name = scaling.pop("rope_theta", config.rope_theta), scaling.pop("type", "default")
    if scaling.get("partial_rotary_factor") == 1:
        del scaling["partial_rotary_factor"]
    if scaling.setdefault("rope_type", older_name) in ("yarn", "llama3"):
        scaling.setdefault("original_max_position_embeddings", config.max_position_embeddings)
    return {"base": base, "scaling": None if scaling == {"rope_type": "default"} else scaling}


def window_of(config: Any, index: int) -> Any:
    if config.model_type != "qwen3":
        return config.sliding_window
    kinds = config.layer_types
    if kinds and not {*kinds} <= {"full_attention", "sliding_attention"}:
        raise ValueError(f"layer_types={kinds} is not implemented.")
    slides = kinds[index] == "sliding_attention" if kinds else index >= config.max_window_layers
    return config.sliding_window if slides and config.use_sliding_window else None


# The model.


class Block(keras.Layer):
    """Attention, then a feed-forward block or experts. It is recomputed as one."""

    def __init__(self, config: Any, index: int) -> None:
        super().__init__(name=f"block_{index}")
        norm, activation = ll.RMSNorm(epsilon=config.rms_norm_eps), ACTIVATIONS[config.hidden_act]
        shared: dict[str, Any] = {
            "kernel_initializer": "zeros"
        }  # The checkpoint's weights replace them.
        attention = ll.Attention(
            config.num_attention_heads,
            config.head_dim,
            num_key_value_heads=config.num_key_value_heads,
            causal=True,
            window=window_of(config, index),
            rotary=rotary_options(config),
            qk_norm=norm if config.model_type == "qwen3" else None,
            use_bias=config.attention_bias,
            rate=config.attention_dropout or 0,
            **shared,
        )
        shared |= {"activation": activation, "gated": True}
        if config.model_type == "mixtral":
            top_k = config.num_experts_per_tok
            # Transformers's loss counts `top_k` shares for a token, and is a mean over the blocks.
            balance = config.router_aux_loss_coef * top_k / config.num_hidden_layers
            mixer = ll.MixtureOfExperts(
                config.num_local_experts,
                config.intermediate_size,
                top_k=top_k,
                renormalize=True,
                balance=balance * config.output_router_logits,
                **shared,
            )
        else:
            mixer = ll.FeedForward(config.intermediate_size, use_bias=config.mlp_bias, **shared)
        self.attend, self.mix = ll.Residual(attention, norm=norm), ll.Residual(mixer, norm=norm)
        for part in (self.attend, self.mix):
            part.build((None, None, config.hidden_size))
        self.built = True

    def call(self, x: Any, segments: Any = None, training: bool = False) -> Any:
        return self.mix(self.attend(x, segments=segments, training=training), training=training)


class LanguageModel(keras.Model):
    """Maps tokens to logits, or `(tokens, segments, labels)` to the nats of each label."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        words, shape = config.vocab_size, (None, None, config.hidden_size)
        self.embedding = keras.layers.Embedding(words, config.hidden_size, "zeros")
        self.blocks = [ll.Recompute(Block(config, i)) for i in range(config.num_hidden_layers)]
        self.norm = ll.RMSNorm(epsilon=config.rms_norm_eps)
        tied = self.embedding if config.tie_word_embeddings else None
        self.head = ll.CrossEntropyHead(words, embedding=tied, ignore_class=IGNORED)
        for part in (self.embedding, self.norm, self.head):
            part.build(shape)
        self.built = True

    def call(self, inputs: Any, training: bool = False) -> Any:
        tokens, segments, labels = inputs if keras.tree.is_nested(inputs) else (inputs, None, None)
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, segments=segments, training=training)
        return self.head(self.norm(x), labels=labels)

    def decoders(self) -> list[Any]:
        return [part for block in self.blocks for part in (block.attend, block.mix)]

    def initial_state(self, batch_size: int, max_length: int) -> list[Any]:
        return [part.initial_state(batch_size, max_length=max_length) for part in self.decoders()]

    def step(self, tokens: Any, state: list[Any]) -> tuple[Any, list[Any]]:
        """Returns the logits after the last of `tokens`, and the next state."""
        x, after = self.embedding(tokens), []
        for part, own in zip(self.decoders(), state, strict=True):
            x, own = part.step(x, own)
            after.append(own)
        return self.head(self.norm(x[:, -1:]))[:, 0], after


# Its weights, as the checkpoint has them.


@dataclasses.dataclass(frozen=True)
class Source:
    """A variable, and the names of the tensors that make it.

    Attributes:
        variable: Ours. A kernel is the transpose of the checkpoint's.
        names: A row for each expert. Those of a row stand side by side in our last axis.
    """

    variable: Any
    names: list[list[str]]

    def parts(self, value: Array) -> dict[str, Array]:
        """Returns views of `value`, which has the variable's shape, in the checkpoint's layout."""
        rows = value if value.ndim == 3 else value[None]
        return {
            name: part if self.variable.name in ("embeddings", "table") else part.T
            for names, row in zip(self.names, rows, strict=True)
            for name, part in zip(names, np.split(row, len(names), -1), strict=True)
        }


def sources(model: LanguageModel) -> Iterator[Source]:
    def of(layer: Any, *names: str) -> Iterator[Source]:
        for variable in layer.weights if layer else ():
            kind = "bias" if variable.name == "bias" else "weight"
            yield Source(variable, [[f"{name}.{kind}" for name in names]])

    yield from of(model.embedding, "model.embed_tokens")
    yield from of(model.norm, "model.norm")
    yield from of(None if model.head.embedding else model.head, "lm_head")
    for index, block in enumerate(model.blocks):
        at, attention, mixer = f"model.layers.{index}", block.attend.layer, block.mix.layer
        yield from of(block.attend.norm_layer, f"{at}.input_layernorm")
        yield from of(block.mix.norm_layer, f"{at}.post_attention_layernorm")
        for name in ("query", "key", "value", "output"):
            yield from of(getattr(attention, f"{name}_dense"), f"{at}.self_attn.{name[0]}_proj")
            yield from of(
                getattr(attention, f"{name}_norm", None), f"{at}.self_attn.{name[0]}_norm"
            )
        if isinstance(mixer, ll.FeedForward):
            yield from of(mixer.hidden_layer, f"{at}.mlp.up_proj", f"{at}.mlp.gate_proj")
            yield from of(mixer.output_layer, f"{at}.mlp.down_proj")
            continue
        experts = [f"{at}.block_sparse_moe.experts.{e}" for e in range(mixer.experts)]
        yield Source(mixer.router, [[f"{at}.block_sparse_moe.gate.weight"]])
        yield Source(mixer.hidden_kernel, [[f"{e}.w3.weight", f"{e}.w1.weight"] for e in experts])
        yield Source(mixer.output_kernel, [[f"{e}.w2.weight"] for e in experts])


class Tensors:
    """A checkpoint's tensors, which are read when they are asked for."""

    def __init__(self, folder: Path) -> None:
        import safetensors

        names, index = ["model.safetensors"], folder / "model.safetensors.index.json"
        if index.exists() and not (folder / names[0]).exists():
            names = sorted({*read_json(index).get("weight_map", {}).values()})
        self.headers: dict[str, tuple[Path, str, tuple[int, ...]]] = {}
        for path in (folder / name for name in names):
            try:
                with safetensors.safe_open(path, "numpy") as file:
                    for name in file.offset_keys():
                        found = file.get_slice(name)
                        self.headers[name] = path, found.get_dtype(), tuple(found.get_shape())
            except (OSError, safetensors.SafetensorError) as error:
                raise ExampleError(f"Cannot read {path}: {error}") from error
        self.matrices_in_8_bits = {
            name
            for name, (_, kind, sizes) in self.headers.items()
            if kind in EIGHT_BITS and len(sizes) == 2
        }
        self.raw = functools.cache(lambda path: dict(safetensors.deserialize(path.read_bytes())))
        self.opened = functools.cache(lambda path: safetensors.safe_open(path, "numpy"))

    def read(self, name: str, shape: Sequence[int]) -> Any:
        path, kind, sizes = self.headers[name]
        if kind not in ("F64", "F32", "F16", "BF16", *EIGHT_BITS) or sizes != tuple(shape):
            raise ExampleError(
                f"{name} is {kind}{sizes}, where floats of 8 to 64 bits, {shape}, are due."
            )
        if kind not in EIGHT_BITS:
            return self.opened(path).get_tensor(name)
        # safetensors gives these to NumPy only as bytes.
        values = np.frombuffer(self.raw(path)[name]["data"], EIGHT_BITS[kind])
        return values.reshape(shape).astype(np.float32)

    def scales(self, name: str, shape: Sequence[int], block: Any) -> Any:
        """Returns the factor of each entry of a matrix. With no `block`, all have the same."""
        if block is None:
            return self.read(name, (1,) * min(len(self.headers[name][2]), 2))
        blocks = [np.arange(size) // step for size, step in zip(shape, block, strict=True)]
        return self.read(name, tuple(int(each[-1]) + 1 for each in blocks))[np.ix_(*blocks)]


def load_weights(model: LanguageModel, folder: Path) -> None:
    wanted, tensors = list(sources(model)), Tensors(folder)
    stored, quantization = tensors.headers.keys(), read_config(folder).quantization_config
    if model.head.embedding and stored & TIED == {"lm_head.weight"}:
        wanted[0] = Source(wanted[0].variable, [["lm_head.weight"]])
    names = {name for source in wanted for row in source.names for name in row}
    scales = {
        name: f"{name}_scale_inv" for name in names & tensors.matrices_in_8_bits if quantization
    }
    names |= {*scales.values()}
    if missing := sorted(names - stored):
        raise ExampleError(f"{folder} lacks the weight {missing[0]}.")
    for name in sorted(stored - names):
        is_tied = name == "lm_head.weight" and np.array_equal(
            *(tensors.read(n, model.embedding.embeddings.shape) for n in TIED)
        )
        if not (is_tied or name.endswith("rotary_emb.inv_freq")):  # Both only repeat others.
            raise ExampleError(f"{folder} has the weight {name}, which its config does not use.")
    for source in wanted:
        value = np.empty(source.variable.shape, source.variable.dtype)
        for name, part in source.parts(value).items():
            part[...] = tensors.read(name, part.shape)
            if name in scales:
                part[...] *= tensors.scales(
                    scales[name], part.shape, quantization["weight_block_size"]
                )
        source.variable.assign(value)


def load_model(folder: Path) -> LanguageModel:
    model = build_model(folder)
    load_weights(model, folder)
    return model


def build_model(folder: Path) -> LanguageModel:
    try:
        return LanguageModel(read_config(folder))
    except (IndexError, TypeError, ValueError) as error:
        raise ExampleError(
            f"Cannot build the model of {folder / 'config.json'}: {error}"
        ) from error


def save_model(model: LanguageModel, original: Path, folder: Path) -> None:
    """Writes float32 weights, beside the original's config and tokenizer."""
    from safetensors.numpy import save_file

    parts = (source.parts(source.variable.numpy()).items() for source in sources(model))
    tensors = {name: np.ascontiguousarray(part) for each in parts for name, part in each}
    with harness.atomically(folder / "model.safetensors") as path:
        save_file(tensors, path, {"format": "pt"})
    given = read_json(original / "config.json")
    config = {k: v for k, v in given.items() if k not in ("torch_dtype", "quantization_config")}
    harness.write_json(folder / "config.json", config | {"dtype": "float32"})
    for name in (name for name in COMPANIONS if (original / name).exists()):
        with harness.atomically(folder / name) as path:
            shutil.copyfile(original / name, path)


# Generating.


def read_tokenizer(folder: Path, config: Any) -> Any:
    import tokenizers

    try:
        tokenizer = tokenizers.Tokenizer.from_file(str(path := folder / "tokenizer.json"))
    except Exception as error:  # It raises a bare `Exception`.
        raise ExampleError(f"Cannot read {path}: {error}") from error
    if tokenizer.get_vocab_size() > config.vocab_size:
        raise ExampleError(f"{path} has more tokens than vocab_size, {config.vocab_size}.")
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def end_tokens(folder: Path, config: Any) -> list[int]:
    path = folder / "generation_config.json"
    ends = (read_json(path) if path.exists() else {}).get("eos_token_id", config.eos_token_id)
    return [] if ends is None else keras.tree.flatten(ends)


def generator(
    model: LanguageModel, temperature: float, top_p: float, top_k: int | None = None
) -> Any:
    """Returns a function from a prompt's tokens, a count and a seed to the tokens that follow."""

    def extend(latest: Any, state: Any, text: Any, seed: Any, index: Any) -> Any:
        logits, state = model.step(latest, state)
        if temperature == 0:
            token = ops.cast(ops.argmax(logits, -1), "int32")
        else:
            pair = ops.stack([seed, ops.cast(index, "int32")])
            token = ll.sample_categorical(
                logits, temperature=temperature, top_k=top_k, top_p=top_p, seed=pair
            )
        return token[:, None], state, ops.slice_update(text, [index], token)

    def begin(prompt: Any, text: Any, seed: Any) -> Any:
        return extend(
            prompt, model.initial_state(1, prompt.shape[1] + text.shape[0]), text, seed, 0
        )

    def go_on(carried: Any, seed: Any, start: Any, stop: Any) -> Any:
        return ops.fori_loop(
            start, stop, lambda index, c: extend(c[0], c[1], c[2], seed, index), carried
        )

    first, rest = (harness.compiled(each, model.weights) for each in (begin, go_on))

    def generate(prompt: Sequence[int], count: int, seed: int) -> Iterator[int]:
        tensor = functools.partial(ops.convert_to_tensor, dtype="int32")
        carried = first(tensor([prompt]), ops.zeros([count], "int32"), tensor(seed))
        yield int(ops.convert_to_numpy(carried[2])[0])
        for start in range(1, count, BURST):
            stop = min(start + BURST, count)
            carried = rest(carried, *map(tensor, (seed, start, stop)))
            yield from ops.convert_to_numpy(carried[2])[start:stop].tolist()

    return generate


def encoded_prompt(folder: Path, tokenizer: Any, config: Any) -> list[int]:
    path = folder / "generation_config.json"
    for name, value in (read_json(path) if path.exists() else {}).items():
        off = 1 if name in OFF_AT_ONE else None if name.endswith("_id") else 0
        is_off = value in (None, [], off)
        if not (is_off or name in OF_GENERATION or name in NOTES):
            raise ExampleError(f"{path} has {name}={value!r}, which is not implemented.")
    prompt: list[int] = tokenizer.encode(FLAGS.prompt).ids
    if not prompt:
        raise ExampleError("--prompt is empty, and this model has no token to start from.")
    if len(prompt) + FLAGS.generate > config.max_position_embeddings:
        raise ExampleError(
            f"--prompt has {len(prompt)} tokens and --generate is {FLAGS.generate}, but the "
            f"model's length is {config.max_position_embeddings}. Shorten one."
        )
    return prompt


def write_sample(
    model: Any, tokenizer: Any, prompt: list[int], ends: list[int], path: Path
) -> None:
    """Prints the continuation as it comes. A token's text may depend on those around it."""
    context, text = prompt, ""
    waiting: list[int] = []
    generate = generator(model, FLAGS.temperature, FLAGS.top_p, FLAGS.top_k)
    tokens = itertools.takewhile(
        lambda t: t not in ends, generate(prompt, FLAGS.generate, FLAGS.seed)
    )
    for token in itertools.chain(tokens, [None]):
        waiting += [] if token is None else [token]
        before, both = tokenizer.decode(context), tokenizer.decode(context + waiting)
        # Bytes that are no character can void those before them.
        piece = both[len(before) :] if both.startswith(before) else tokenizer.decode(waiting)
        if token is None or not piece.endswith(
            "\N{REPLACEMENT CHARACTER}"
        ):  # Else more may follow.
            print(piece, end="", flush=True)
            context, waiting, text = context + waiting, [], text + piece
    print()
    with harness.atomically(path) as partial:
        partial.write_bytes(text.encode())


# Fine-tuning.


def packed(text: str, tokenizer: Any, ends: list[int]) -> Array:
    """Returns three rows: all the tokens, the document of each, and the token after each."""
    documents = [each for each in text.split(FLAGS.separator or "\0") if each.strip()]
    encoded = [[*each.ids, *ends[:1]] for each in tokenizer.encode_batch_fast(documents)]
    rows = [[ids[:-1], [n] * (len(ids) - 1), ids[1:]] for n, ids in enumerate(encoded) if ids]
    stream = np.concatenate([np.zeros((3, 0), np.int32), *(np.array(r, np.int32) for r in rows)], 1)
    if stream.shape[1] < 20:
        raise ExampleError(
            f"--text={FLAGS.text} has {stream.shape[1]} tokens to learn, and needs 20."
        )
    return stream


def batch(rows: Array) -> tuple[Any, Array, Array]:
    """Keras wants targets and weights for a metric. The head has the labels among its inputs."""
    return tuple(rows), rows[2], (rows[2] != IGNORED).astype(np.float32)


def fine_tune(folder: Path, stream: Array, sample: Callable[[Any], None] | None) -> None:
    """Trains on rows that start anywhere in the first 95%, and scores up to 8 rows of the rest."""
    train, held_out = np.split(stream, [stream.shape[1] * 19 // 20], 1)
    length, held_out = min(FLAGS.length, train.shape[1]), held_out[:, : 8 * FLAGS.length]
    padding = np.tile(np.array([[0], [-1], [IGNORED]], np.int32), -held_out.shape[1] % length)

    def compiled_model() -> Any:
        model = load_model(folder)
        nats = keras.metrics.MeanMetricWrapper(lambda _, nats: nats, name="nats")
        model.compile(harness.optimizer(FLAGS.train_examples, 0.0), weighted_metrics=[nats])
        return model

    def draw_epoch(rng: np.random.Generator) -> Any:
        starts = rng.integers(train.shape[1] - length + 1, size=(FLAGS.train_examples, 1))
        return batch(train[:, starts + np.arange(length)])

    def finish(model: Any, history: Any, directory: Path) -> dict[str, Any]:
        save_model(model, folder, directory)
        if sample:
            sample(model)
        return {
            "perplexity_before": math.exp(history[0]["untrained_nats"]),
            "perplexity_after": math.exp(history[-1]["val_nats"]),
            "held_out_tokens": held_out.shape[1],
        }

    experiment = harness.Experiment(
        "language_model",
        data=[stream],
        flags=["model", "length", *(OF_A_SAMPLE if sample else [])],
        compiled_model=compiled_model,
        draw_epoch=draw_epoch,
        validation=batch(np.concatenate([held_out, padding], 1).reshape(3, -1, length)),
        finish=finish,
        summary="Perplexity on {held_out_tokens:,} held-out tokens: {perplexity_before:.2f} "
        "before, {perplexity_after:.2f} after.",
        results=[
            "model.safetensors",
            "config.json",
            *(["sample.txt"] if sample else []),
            *(n for n in COMPANIONS if (folder / n).exists()),
        ],
        scores_first=True,
        saves_model=False,
    )
    harness.carry_out(experiment)


def main() -> None:
    if FLAGS.prompt is None and FLAGS.text is None:
        raise ExampleError("Give a --prompt to continue, a --text to fine-tune on, or both.")
    text = None if FLAGS.text is None else harness.read_text(FLAGS.text, shortest=20)
    folder, output = (
        fetched(FLAGS.model, ["config.json", *COMPANIONS]),
        Path(FLAGS.output_dir).expanduser(),
    )
    config = read_config(folder)
    tokenizer, ends = read_tokenizer(folder, config), end_tokens(folder, config)
    prompt = None if FLAGS.prompt is None else encoded_prompt(folder, tokenizer, config)
    stream = None if text is None else packed(text, tokenizer, ends)
    if text is not None and FLAGS.length > config.max_position_embeddings:
        limit = config.max_position_embeddings
        raise ExampleError(f"--length={FLAGS.length} is past the model's length, {limit}.")
    folder = fetched(FLAGS.model, ["model*.safetensors", "model.safetensors.index.json"])
    Tensors(folder)  # A missing file is named before the output directory is claimed.

    def sample(model: LanguageModel) -> None:
        write_sample(model, tokenizer, prompt or [], ends, output / "sample.txt")

    if stream is not None:
        fine_tune(folder, stream, sample if prompt else None)
    else:
        settings = {f"--{name}": FLAGS[name].value for name in ("model", "seed", *OF_A_SAMPLE)}
        model = load_model(folder)
        with harness.claimed(output, {"example": "language_model"} | settings, ["sample.txt"]):
            sample(model)


def run() -> None:
    define_flags()
    harness.run(main, needs=["huggingface_hub", "safetensors", "tokenizers"])


if __name__ == "__main__":
    run()
