"""examples/chat.py, on a tiny model with random weights."""

import importlib
import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

safetensors = pytest.importorskip("safetensors.numpy")
tokenizers = pytest.importorskip("tokenizers")

EXAMPLES = Path(__file__).parents[2] / "examples"
WORDS, WIDTH, HIDDEN, HEADS, SHARED_HEADS, HEAD_WIDTH, LAYERS = 50, 64, 96, 4, 2, 8, 2
SETTINGS = {
    "model_type": "llama",
    "hidden_size": WIDTH,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "num_key_value_heads": SHARED_HEADS,
    "head_dim": HEAD_WIDTH,
    "max_position_embeddings": 64,
    "rope_theta": 100.0,
    "rope_scaling": {"rope_type": "linear", "factor": 2.0},
}


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module


def write_model(folder, **changes):
    """Two shards, of which it returns the weights."""
    queries, keys = HEADS * HEAD_WIDTH, SHARED_HEADS * HEAD_WIDTH
    layer = {"self_attn.q_proj": (queries, WIDTH), "self_attn.o_proj": (WIDTH, queries)}
    layer |= {"self_attn.k_proj": (keys, WIDTH), "self_attn.v_proj": (keys, WIDTH)}
    layer |= {"mlp.gate_proj": (HIDDEN, WIDTH), "mlp.up_proj": (HIDDEN, WIDTH)}
    layer |= {"mlp.down_proj": (WIDTH, HIDDEN)}
    layer |= {"input_layernorm": (WIDTH,), "post_attention_layernorm": (WIDTH,)}
    shapes = {"model.embed_tokens": (WORDS, WIDTH), "model.norm": (WIDTH,)}
    shapes |= {} if changes.get("tie_word_embeddings") else {"lm_head": (WORDS, WIDTH)}
    shapes |= {f"model.layers.{n}.{name}": it for n in range(LAYERS) for name, it in layer.items()}
    random = np.random.default_rng(0)
    weights = {
        f"{name}.weight": random.normal(len(shape) == 1, 0.1, shape).astype(jnp.bfloat16)
        for name, shape in shapes.items()
    }
    homes = {name: f"model-{n % 2}.safetensors" for n, name in enumerate(weights)}
    for file in set(homes.values()):
        safetensors.save_file({it: weights[it] for it in homes if homes[it] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    (folder / "config.json").write_text(json.dumps(SETTINGS | changes))
    (folder / "chat_template.jinja").write_text("w1 {{ messages[0].content }} w2")
    words = tokenizers.models.WordLevel({f"w{n}": n for n in range(WORDS)}, unk_token="w0")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    return {name.removesuffix(".weight"): it.astype(float) for name, it in weights.items()}


def expected_logits(weights, tokens):
    """With no cache, and with rotations as complex products."""
    norm = lambda x, name: x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6) * weights[name]
    x, half = weights["model.embed_tokens"][tokens], HEAD_WIDTH // 2
    turns = np.exp(0.5j * np.outer(range(len(x)), 100 ** (-np.arange(half) / half)))[:, None]
    for layer in (f"model.layers.{n}" for n in range(LAYERS)):
        h = norm(x, f"{layer}.input_layernorm")
        q, k, v = (h @ weights[f"{layer}.self_attn.{it}_proj"].T for it in "qkv")
        q, k, v = (it.reshape(len(x), -1, HEAD_WIDTH) for it in (q, k, v))
        q, k = ((it[..., :half] + 1j * it[..., half:]) * turns for it in (q, k))
        k, v = (it.repeat(HEADS // SHARED_HEADS, 1) for it in (k, v))
        shares = np.tril(np.exp(np.einsum("qhf,khf->hqk", q, k.conj()).real / HEAD_WIDTH**0.5))
        mixed = np.einsum("hqk,khf->qhf", shares / shares.sum(-1, keepdims=True), v)
        x = x + mixed.reshape(len(x), -1) @ weights[f"{layer}.self_attn.o_proj"].T
        h = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = (h @ weights[f"{layer}.mlp.{it}_proj"].T for it in ("gate", "up"))
        x = x + (gate / (1 + np.exp(-gate)) * up) @ weights[f"{layer}.mlp.down_proj"].T
    return weights.get("lm_head", weights["model.embed_tokens"]) @ norm(x[-1], "model.norm")


@pytest.mark.parametrize("levels, tied", [(None, False), ("int8", True), ("int4", False)])
def test_logits_through_the_cache(example, tmp_path, levels, tied):
    exact, llama = write_model(tmp_path, tie_word_embeddings=tied), example("llama")
    folder = example("llama_folder").Folder(str(tmp_path))
    weights, caches = folder.weights(levels), llama.empty_caches(folder.config, 12)
    rounded = {name: np.asarray(llama.widen(weights[f"{name}.weight"]), float) for name in exact}
    for name, matrix in exact.items():
        half_step = np.abs(matrix).max() / jnp.iinfo(levels).max / 2 if levels else 0
        assert np.abs(rounded[name] - matrix).max() <= 1.001 * half_step
    tokens = np.int32([3, 41, 5, 9, 26, 5, 35, 8, 9])
    for start, end in (0, 7), (7, 8), (8, 9):
        logits, caches = llama.predict(folder.config, weights, caches, tokens[start:end], start)
        np.testing.assert_allclose(logits, expected_logits(rounded, tokens[:end]), atol=1e-4)


@pytest.mark.idle
@pytest.mark.parametrize("settings", [{}, {"MILLSTREAM_DEVICE": "off"}])
def test_the_reply_is_greedy_on_either_device(python, tmp_path, settings):
    weights, tokens = write_model(tmp_path), [1, 7, 8, 2]
    for _ in range(8):
        tokens.append(expected_logits(weights, tokens).argmax())
    arguments = ["w7 w8", "--model", str(tmp_path), "--tokens", "8"]
    setup = f"import sys; sys.path.append({str(EXAMPLES)!r}); sys.argv += {arguments}"
    run = python(f"{setup}; import chat; chat.main()", **settings)
    assert run.stdout.split() == [f"w{it}" for it in tokens[4:]], run.stderr
    assert "tokens a second" in run.stderr


@pytest.mark.idle
@pytest.mark.parametrize(
    "changes, lost, message",
    [
        ({}, "config.json", "cannot read config.json"),
        ({}, "model-1.safetensors", "cannot read the weights"),
        ({"model_type": "gpt2"}, "", "not a Llama-style model, but gpt2"),
        ({"rope_scaling": {"type": "yarn"}}, "", "its rope scaling is yarn"),
        ({"num_hidden_layers": 3}, "", "no model.layers.2"),
    ],
)
def test_other_folders_are_refused(example, tmp_path, changes, lost, message):
    write_model(tmp_path, **changes)
    if lost:
        (tmp_path / lost).unlink()
    reader = example("llama_folder")
    with pytest.raises(reader.ModelError, match=message):
        reader.Folder(str(tmp_path)).weights(None)
