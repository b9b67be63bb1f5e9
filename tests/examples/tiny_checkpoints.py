"""Small random checkpoints that Transformers writes, and its results on them."""

import json

import numpy as np
import tokenizers
from kernel_inputs import needs

needs("torch", "transformers", "accelerate")

import safetensors.torch  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402

SIZES = {"vocab_size": 260, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}
CONTEXT = {"factor": 4.0, "original_max_position_embeddings": 128, "rope_theta": 500.0}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **CONTEXT}
VARIANTS = {
    "llama": ("llama", {"tie_word_embeddings": True}, torch.bfloat16),
    "llama 3": (
        "llama",
        {"rope_parameters": LLAMA3, "attention_bias": True, "mlp_bias": True, "head_dim": 8},
        torch.float32,
    ),
    "mistral": (
        "mistral",
        {"sliding_window": 5, "hidden_act": "gelu", "num_key_value_heads": 4}
        | {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 100.0}},
        torch.float16,
    ),
    "qwen3": (
        "qwen3",
        {"head_dim": 16, "use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}
        | {"rope_parameters": {"rope_type": "yarn", **CONTEXT}, "rms_norm_eps": 0.01},
        torch.float64,
    ),
    "mixtral": ("mixtral", {"num_local_experts": 4, "sliding_window": 7}, torch.bfloat16),
    "mixtral, top 1": (
        "mixtral",
        {"num_local_experts": 3, "num_experts_per_tok": 1},
        torch.float32,
    ),
}
TOKENS = np.random.default_rng(0).integers(260, size=(2, 20), dtype=np.int32)


def write(folder, variant):
    """Those in 16 bits are sharded."""
    family, options, dtype = VARIANTS[variant]
    config = transformers.AutoConfig.for_model(family, **SIZES | options, eos_token_id=256)
    model = transformers.AutoModelForCausalLM.from_config(config)
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        weight.data.normal_(1.0 if "norm" in name else 0.0, 0.3)
    model.to(dtype).save_pretrained(folder, max_shard_size="9KB" if dtype.itemsize == 2 else "1GB")
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, [])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def in_8_bits(folder, dtype, block=None, scale_dtype=torch.float32):
    """Rewrites the matrices of the blocks. With a `block`, each such piece gets its own scale."""
    for path in folder.glob("*.safetensors"):
        tensors = safetensors.torch.load_file(path)
        for name in [name for name in tensors if name.endswith(("_proj.weight", "w1.weight"))]:
            weight = tensors[name].float()
            if block:
                grid = [-(-size // step) for size, step in zip(weight.shape, block, strict=True)]
                scales = (2 ** (-6 * torch.rand(grid))).to(scale_dtype)
                tensors[f"{name}_scale_inv"] = scales
                weight /= scales.float().kron(torch.ones(block))[: len(weight), : weight.shape[1]]
            tensors[name] = weight.to(dtype)
        safetensors.torch.save_file(tensors, path, {"format": "pt"})
    if block:
        config = json.loads((folder / "config.json").read_text())
        options = transformers.FineGrainedFP8Config(weight_block_size=block).to_dict()
        (folder / "config.json").write_text(json.dumps(config | {"quantization_config": options}))
    return folder


def theirs(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return model.float()  # Of an 8-bit checkpoint, it leaves some weights in bfloat16.


@torch.no_grad()
def logits(model, tokens):
    return model(torch.tensor(tokens).long()).logits.numpy()


def greedy(model, prompt, count):
    found = model.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)
    return found[0, len(prompt) :].tolist()


def assert_same_as_transformers(example, folder, tokens=TOKENS, count=11):
    model, other = example.load_model(folder), theirs(folder)
    due = logits(other, tokens)
    np.testing.assert_allclose(model.predict_on_batch(tokens), due, 0, 2e-5 * abs(due).max())
    prompt = tokens[0, :6].tolist()
    expected = greedy(other, prompt, count)
    assert list(example.generator(model, 0, 1)(prompt, count, 0))[: len(expected)] == expected
