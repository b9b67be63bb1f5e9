import itertools
import json
import shutil

import ml_dtypes
import numpy as np
import pytest
import tiny_checkpoints
import tokenizers
from example_runs import contents, metrics_in, run
from safetensors.numpy import load_file, save_file
from tiny_checkpoints import TOKENS, VARIANTS, assert_same_as_transformers, theirs, torch

from layers_lib.examples import language_model
from layers_lib.examples.harness import training

EXAMPLE = language_model
TEXT = "".join(f"The cat sat on mat {n % 7}.\n\n" for n in range(60))


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return tiny_checkpoints.write(tmp_path_factory.mktemp("stored"), "llama 3")


@pytest.mark.parametrize(
    "variant", [pytest.param(v, marks=[pytest.mark.slow] * (v != "qwen3")) for v in VARIANTS]
)
def test_logits_and_greedy_tokens_are_those_of_transformers(variant, tmp_path):
    assert_same_as_transformers(language_model, tiny_checkpoints.write(tmp_path, variant))


@pytest.mark.parametrize("dtype", ["e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz"])
def test_floats_of_8_bits(dtype, stored, tmp_path):
    folder = shutil.copytree(stored, tmp_path / "model")
    tiny_checkpoints.in_8_bits(folder, getattr(torch, f"float8_{dtype}"))
    due = tiny_checkpoints.logits(theirs(folder), TOKENS)
    found = language_model.load_model(folder)(TOKENS)
    np.testing.assert_allclose(found, due, 0, 2e-5 * abs(due).max())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variant", "scales"), [("qwen3", "float32"), ("mixtral", "float8_e8m0fnu")]
)
def test_floats_of_8_bits_with_scales(variant, scales, tmp_path):
    folder, saved = tiny_checkpoints.write(tmp_path / "model", variant), tmp_path / "saved"
    tiny_checkpoints.in_8_bits(folder, torch.float8_e4m3fn, (4, 8), getattr(torch, scales))
    assert_same_as_transformers(language_model, folder)
    saved.mkdir()
    language_model.save_model(language_model.load_model(folder), folder, saved)
    assert "quantization_config" not in (saved / "config.json").read_text()
    np.testing.assert_allclose(
        *(tiny_checkpoints.logits(theirs(f), TOKENS) for f in (saved, folder)), 0, 1e-5
    )


@pytest.mark.parametrize("shape", [(), (1,), (1, 1)])
def test_one_scale_for_a_whole_matrix(shape, stored, tmp_path):
    folder, name = shutil.copytree(stored, tmp_path / "model"), "model.embed_tokens.weight"
    table = np.full((260, 16), 3, ml_dtypes.float8_e4m3fn)
    with_weights(**{name: table, f"{name}_scale_inv": np.full(shape, 0.25, np.float32)})(folder)
    with_config(quantization_config={"quant_method": "fp8", "weight_block_size": None})(folder)
    np.testing.assert_array_equal(language_model.load_model(folder).embedding.embeddings, 0.75)


def test_the_last_block_of_a_scale_may_be_cut_short(stored, tmp_path):
    """Transformers refuses such sizes on a CPU."""
    folder = shutil.copytree(stored, tmp_path / "model")
    tiny_checkpoints.in_8_bits(folder, torch.float8_e4m3fn, (5, 7))
    for found, due in zip(
        *(language_model.load_model(f).get_weights() for f in (folder, stored)), strict=True
    ):
        np.testing.assert_allclose(found, due, rtol=1 / 16, atol=2**-10)  # One rounding.


@pytest.mark.slow
def test_smollm2_continues_a_prompt_as_transformers_does(tmp_path, capsys):
    name, prompt = "HuggingFaceTB/SmolLM2-135M-Instruct", "The capital of France is"
    flags = f"--model={name}", f"--prompt={prompt}", "--generate=16", "--temperature=0"
    assert run(language_model, *flags, f"--output_dir={tmp_path}") == 0
    tokenizer, other = (
        tiny_checkpoints.transformers.AutoTokenizer.from_pretrained(name),
        theirs(name),
    )
    tokens = tokenizer(prompt).input_ids
    more = tiny_checkpoints.greedy(other, tokens, 16)
    expected = tokenizer.decode(more, skip_special_tokens=True)
    assert (tmp_path / "sample.txt").read_bytes().decode() == expected
    assert "Paris" in expected and expected in capsys.readouterr().out
    model = language_model.load_model(language_model.fetched(name, ["config.json"]))
    whole = np.array([tokens + more], np.int32)
    due = tiny_checkpoints.logits(other, whole)
    np.testing.assert_allclose(model(whole), due, 0, 2e-5 * abs(due).max())


@pytest.mark.slow
def test_fine_tuning_resumes_and_writes_what_transformers_loads(tmp_path, monkeypatch):
    (original := tmp_path / "original").mkdir()
    tiny_checkpoints.write(original, "mixtral")
    (tmp_path / "a.txt").write_text(TEXT, "utf-16")
    flags = [
        f"--model={original}",
        f"--text={tmp_path / 'a.txt'}",
        f"--output_dir={tmp_path / 'out'}",
    ]
    flags += ["--length=32", "--epochs=2", "--learning_rate=0.02", "--prompt=The", "--generate=4"]
    save = training._save

    def save_and_stop(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(training, "_save", save_and_stop)
        assert run(language_model, *flags) == 130
    assert run(language_model, *flags) == 0
    metrics = metrics_in(tmp_path / "out")
    assert metrics["perplexity_after"] < metrics["perplexity_before"] / 5
    assert "sample.txt" in contents(tmp_path / "out")

    # The held-out tokens are the end of one document and two whole ones, each scored alone.
    tokenizer = language_model.read_tokenizer(original, language_model.read_config(original))
    ids = [[*tokenizer.encode(each).ids, 256] for each in TEXT.split("\n\n")[:-1]]
    documents = [n for n, each in enumerate(ids) for _ in each[1:]]
    pairs = np.array([pair for each in ids for pair in itertools.pairwise(each)])
    count, nats, tuned = metrics["held_out_tokens"], [], theirs(tmp_path / "out")
    pieces = np.array(documents[-count:]) * 100 + np.arange(count) // 32  # A row ends one too.
    for piece in np.unique(pieces):
        tokens, labels = pairs[-count:][pieces == piece].T
        logits = tiny_checkpoints.logits(tuned, tokens[None])[0]
        nats += [*np.log(np.exp(logits).sum(-1)) - logits[range(len(labels)), labels]]
    assert metrics["perplexity_after"] == pytest.approx(np.exp(np.mean(nats)), 1e-4)


def test_an_older_config_reads_the_same(stored, tmp_path):
    config = json.loads((stored / "config.json").read_text())
    scaling = config.pop("rope_parameters")
    config |= {"rope_theta": scaling.pop("rope_theta"), "torch_dtype": config.pop("dtype")}
    config["rope_scaling"] = {"type": scaling.pop("rope_type"), **scaling}
    shutil.copytree(stored, tmp_path, dirs_exist_ok=True)
    (tmp_path / "config.json").write_text(json.dumps(config), "utf-8-sig")
    np.testing.assert_array_equal(
        *(language_model.load_model(f)(TOKENS) for f in (stored, tmp_path))
    )


def with_config(**changes):
    def change(folder):
        path = folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return change


def with_weights(**changes):
    def change(folder):
        tensors = load_file(folder / "model.safetensors") | changes
        save_file({k: v for k, v in tensors.items() if v is not None}, folder / "model.safetensors")

    return change


def scaled_then(**changes):
    return lambda f: with_config(**changes)(
        tiny_checkpoints.in_8_bits(f, torch.float8_e5m2, (4, 8))
    )


def unscaled(folder):
    tiny_checkpoints.in_8_bits(folder, torch.float8_e5m2)
    with_config(quantization_config={"quant_method": "fp8"})(folder)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (with_config(model_type="gpt2"), "model_type='gpt2'"),
        (with_config(attn_logit_softcapping=50), "attn_logit_softcapping=50"),
        (with_config(sliding_window=4), "sliding_window=4"),
        (with_config(rope_interleaved=True), "rope_interleaved=True"),
        (with_config(hidden_act="mish"), "hidden_act='mish'"),
        (with_config(rope_parameters={"rope_type": "dynamic", "factor": 2}), "'dynamic'"),
        (with_config(tie_word_embeddings=True), "the weight lm_head.weight"),
        (with_config(intermediate_size=8), "up_proj.weight is F32(24, 16)"),
        (with_config(max_position_embeddings=66), "the model's length is 66"),
        (
            lambda folder: (folder / "generation_config.json").write_text(
                '{"repetition_penalty": 2}'
            ),
            "repetition_penalty=2",
        ),
        (with_config(quantization_config={"quant_method": "awq"}), "quant_method='awq'"),
        (with_config(quantization_config="fp8"), "quantization_config='fp8'"),
        (with_config(quantization_config={}), "quant_method=None"),
        *(
            (with_config(quantization_config={"quant_method": "fp8", name: x}), f"{name}={x!r}")
            for name, values in {
                "activation_scheme": ["static"],
                "fmt": ["int4"],
                "weight_block_size": [4, [4], [0, 0], [4.0, 8.0]],
            }.items()
            for x in values
        ),
        (scaled_then(quantization_config=None), "weight_scale_inv, which its config does not use"),
        (scaled_then(quantization_config={"quant_method": "fp8"}), "scale_inv is F32(8, 2)"),
        (unscaled, "lacks the weight model.layers.0.mlp.down_proj.weight_scale_inv"),
        (with_weights(extra=np.ones(1)), "the weight extra"),
        (with_weights(**{"model.norm.weight": None}), "lacks the weight model.norm.weight"),
        (with_weights(**{"model.norm.weight": np.ones(16, np.int8)}), "model.norm.weight is I8"),
        (lambda folder: (folder / "model.safetensors").write_text("cut"), "model.safetensors"),
        *(
            (lambda folder, name=name: (folder / name).unlink(), name)
            for name in ("config.json", "tokenizer.json", "model.safetensors")
        ),
    ],
)
def test_what_it_cannot_load_is_named(damage, cause, stored, tmp_path, error_of):
    damage(folder := shutil.copytree(stored, tmp_path / "model"))
    assert cause in error_of(
        f"--model={folder}", "--prompt=The", f"--output_dir={tmp_path / 'out'}"
    )
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("text", "cause"), [("", "has 0 characters"), (" \n" * 30, "has 0 tokens")]
)
def test_an_empty_text_is_named(text, cause, stored, tmp_path, error_of):
    (tmp_path / "a.txt").write_text(text)
    flags = f"--model={stored}", f"--text={tmp_path / 'a.txt'}", f"--output_dir={tmp_path / 'out'}"
    assert cause in error_of(*flags)
    assert not (tmp_path / "out").exists()


def test_tuning_never_overwrites_a_sample(stored, tmp_path, error_of):
    (tmp_path / "sample.txt").write_text(TEXT)
    flags = f"--model={stored}", f"--text={tmp_path / 'sample.txt'}", f"--output_dir={tmp_path}"
    assert "sample.txt would be overwritten" in error_of(*flags, "--prompt=The", "--length=16")
    assert (tmp_path / "sample.txt").read_text() == TEXT


def test_drawing_from_the_top_one_is_greedy(stored, tmp_path):
    folder = shutil.copytree(stored, tmp_path / "model")
    neutral = {"diversity_penalty": 0.0, "typical_p": 1.0, "num_return_sequences": 1}
    (folder / "generation_config.json").write_text(json.dumps(neutral))
    flags = f"--model={folder}", "--prompt=The", "--generate=6"
    for name, flag in (("greedy", "--temperature=0"), ("top", "--top_k=1")):
        assert run(language_model, *flags, flag, f"--output_dir={tmp_path / name}") == 0
    greedy, top = ((tmp_path / name / "sample.txt").read_bytes() for name in ("greedy", "top"))
    assert greedy == top


def test_a_tied_checkpoint_may_hold_only_the_head(stored, tmp_path):
    folder = shutil.copytree(stored, tmp_path / "model")
    with_config(tie_word_embeddings=True)(folder)
    with_weights(**{"model.embed_tokens.weight": None})(folder)
    table = language_model.load_model(folder).embedding.embeddings
    np.testing.assert_array_equal(table, load_file(folder / "model.safetensors")["lm_head.weight"])


def test_a_cut_character_spoils_no_other(stored, tmp_path, monkeypatch):
    folder = shutil.copytree(stored, tmp_path / "model")
    spelt = tokenizers.models.BPE({f"<0x{n:02X}>": n for n in range(256)}, [], byte_fallback=True)
    tokenizer = tokenizers.Tokenizer(spelt)
    tokenizer.decoder = tokenizers.decoders.ByteFallback()
    tokenizer.save(str(folder / "tokenizer.json"))
    monkeypatch.setattr(language_model, "generator", lambda *_: lambda *_: "世界".encode()[:4])
    assert run(language_model, f"--model={folder}", "--prompt=你", f"--output_dir={tmp_path}") == 0
    assert (tmp_path / "sample.txt").read_text("utf-8") == "世\N{REPLACEMENT CHARACTER}"
