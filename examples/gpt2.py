"""Continues a text with a pretrained GPT-2 from Hugging Face, in plain JAX.

Needs `pip install jax huggingface_hub safetensors "tokenizers>=1"`.
"""

import argparse
import json
import time
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
from huggingface_hub import hf_hub_download
from jax import Array, lax
from safetensors.numpy import load_file
from tokenizers import Tokenizer

Weights = dict[str, Array]
# The keys and the values that one layer has seen, each [head, position, feature].
Cache = tuple[Array, Array]


def dense(weights: Weights, name: str, x: Array) -> Array:
    return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]


def normalise(weights: Weights, name: str, x: Array) -> Array:
    standard = (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)
    return standard * weights[f"{name}.weight"] + weights[f"{name}.bias"]


def attend(qkv: Array, cache: Cache, start: Array) -> tuple[Array, Cache]:
    heads, length, width = cache[0].shape
    query, key, value = qkv.reshape(len(qkv), 3, heads, width).transpose(1, 2, 0, 3)
    keys = lax.dynamic_update_slice_in_dim(cache[0], key, start, axis=1)
    values = lax.dynamic_update_slice_in_dim(cache[1], value, start, axis=1)
    visible = jnp.arange(length) <= start + jnp.arange(len(qkv))[:, None]
    attention = jax.nn.softmax(query @ keys.mT / width**0.5, where=visible)
    return (attention @ values).swapaxes(0, 1).reshape(len(qkv), -1), (keys, values)


def next_token(
    weights: Weights, caches: list[Cache], tokens: Array, start: Array
) -> tuple[Array, list[Cache]]:
    x = weights["wte.weight"][tokens] + weights["wpe.weight"][start + jnp.arange(len(tokens))]
    updated = []
    for index, cache in enumerate(caches):
        layer = f"h.{index}"
        qkv = dense(weights, f"{layer}.attn.c_attn", normalise(weights, f"{layer}.ln_1", x))
        attended, cache = attend(qkv, cache, start)
        x += dense(weights, f"{layer}.attn.c_proj", attended)
        wide = dense(weights, f"{layer}.mlp.c_fc", normalise(weights, f"{layer}.ln_2", x))
        x += dense(weights, f"{layer}.mlp.c_proj", jax.nn.gelu(wide))
        updated.append(cache)
    return (weights["wte.weight"] @ normalise(weights, "ln_f", x[-1])).argmax(), updated


@partial(jax.jit, static_argnames=("layers", "heads", "count"))
def generate(weights: Weights, prompt: Array, layers: int, heads: int, count: int) -> Array:
    """Picks the likeliest token, `count` times."""
    empty = jnp.zeros((heads, len(prompt) + count, weights["wte.weight"].shape[1] // heads))

    def step(
        state: tuple[Array, list[Cache]], at: Array
    ) -> tuple[tuple[Array, list[Cache]], Array]:
        token, caches = state
        return next_token(weights, caches, token[None], at), token

    first = next_token(weights, [(empty, empty)] * layers, prompt, jnp.int32(0))
    return lax.scan(step, first, len(prompt) + jnp.arange(count))[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The old mill by the stream")
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--tokens", type=int, default=40)
    args = parser.parse_args()

    config = json.loads(Path(hf_hub_download(args.model, "config.json")).read_text())
    tokenizer = Tokenizer.from_file(hf_hub_download(args.model, "tokenizer.json")).compile()
    prompt = tokenizer.encode(args.prompt).ids
    if not prompt or not 0 < args.tokens <= config["n_positions"] - len(prompt):
        parser.error(f"give a prompt and some tokens, {config['n_positions']} at most in all")
    stored = load_file(hf_hub_download(args.model, "model.safetensors"))
    weights = {name.removeprefix("transformer."): jnp.asarray(x) for name, x in stored.items()}

    inputs = weights, jnp.asarray(prompt)
    compiled = generate.lower(*inputs, config["n_layer"], config["n_head"], args.tokens).compile()
    start = time.perf_counter()
    tokens = compiled(*inputs).tolist()
    rate = args.tokens / (time.perf_counter() - start)
    print(tokenizer.decode(prompt + tokens))
    print(f"{rate:.1f} tokens a second on {jax.devices()[0]!r}")


if __name__ == "__main__":
    main()
