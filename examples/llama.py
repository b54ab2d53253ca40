"""A Llama-style language model in plain JAX, with weights under Hugging Face's names."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

# The four-bit weights of a row that share a scale.
GROUP = 32


@dataclass(frozen=True)
class Config:
    layers: int
    shared_heads: int
    # Radians from one position to the next, for each pair of a head's features.
    frequencies: tuple[float, ...]
    epsilon: float
    # The name of the matrix that scores the words.
    head: str

    @property
    def head_width(self) -> int:
        return 2 * len(self.frequencies)


class Quantised(NamedTuple):
    """Integers [row, group, member], and their scales [row, group, 1]."""

    levels: Array
    scales: Array


Weights = dict[str, Array | Quantised]
# The keys and the values that one layer has seen, each [head, position, feature].
Cache = tuple[Array, Array]


@partial(jax.jit, static_argnames="dtype")
def quantise(matrix: Array, dtype: str) -> Quantised:
    """Rounds to the nearest level. A row of int8 is one group."""
    rows, columns = matrix.shape
    members = GROUP if dtype == "int4" and columns % GROUP == 0 else columns
    groups, top = matrix.astype("float32").reshape(rows, -1, members), jnp.iinfo(dtype).max
    scales = jnp.abs(groups).max(-1, keepdims=True) / top
    return Quantised(jnp.round(groups / jnp.where(scales > 0, scales, 1)).astype(dtype), scales)


def widen(stored: Array | Quantised) -> Array:
    if isinstance(stored, Quantised):
        return (stored.levels.astype("float32") * stored.scales).reshape(len(stored.levels), -1)
    return stored.astype("float32")


def linear(weights: Weights, name: str, x: Array) -> Array:
    y = x @ widen(weights[f"{name}.weight"]).T
    return y + widen(weights[f"{name}.bias"]) if f"{name}.bias" in weights else y


def normalise(config: Config, weights: Weights, name: str, x: Array) -> Array:
    gain = widen(weights[f"{name}.weight"])
    return x * lax.rsqrt((x**2).mean(-1, keepdims=True) + config.epsilon) * gain


def rotate(config: Config, x: Array, positions: Array) -> Array:
    angles = positions[:, None] * jnp.array(config.frequencies)
    cos, sin, (a, b) = jnp.cos(angles), jnp.sin(angles), jnp.split(x, 2, -1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def attend(
    config: Config, weights: Weights, name: str, x: Array, cache: Cache, start: Array
) -> tuple[Array, Cache]:
    def heads(projection: str) -> Array:
        flat = linear(weights, f"{name}.{projection}", x)
        return flat.reshape(len(x), -1, config.head_width).swapaxes(0, 1)

    positions = start + jnp.arange(len(x))
    query, key = (rotate(config, heads(it), positions) for it in ("q_proj", "k_proj"))
    keys = lax.dynamic_update_slice_in_dim(cache[0], key, start, axis=1)
    values = lax.dynamic_update_slice_in_dim(cache[1], heads("v_proj"), start, axis=1)
    grouped = query.reshape(config.shared_heads, -1, *query.shape[1:])
    scores = jnp.einsum("hgqf,hkf->hgqk", grouped, keys) / config.head_width**0.5
    visible = jnp.arange(keys.shape[1]) <= positions[:, None]
    shares = jax.nn.softmax(jnp.where(visible, scores, -jnp.inf))
    mixed = jnp.einsum("hgqk,hkf->qhgf", shares, values).reshape(len(x), -1)
    return linear(weights, f"{name}.o_proj", mixed), (keys, values)


def empty_caches(config: Config, positions: int) -> list[Cache]:
    shape = config.shared_heads, positions, config.head_width
    return [(jnp.zeros(shape), jnp.zeros(shape)) for _ in range(config.layers)]


@partial(jax.jit, static_argnames="config", donate_argnames="caches")
def predict(
    config: Config, weights: Weights, caches: list[Cache], tokens: Array, start: Array
) -> tuple[Array, list[Cache]]:
    """The logits of the word that follows `tokens`, the first of which is at position `start`."""
    x = widen(jax.tree.map(lambda table: table[tokens], weights["model.embed_tokens.weight"]))
    updated = []
    for index, cache in enumerate(caches):
        layer = f"model.layers.{index}"
        h = normalise(config, weights, f"{layer}.input_layernorm", x)
        attended, cache = attend(config, weights, f"{layer}.self_attn", h, cache, start)
        x += attended
        h = normalise(config, weights, f"{layer}.post_attention_layernorm", x)
        gate, up = (linear(weights, f"{layer}.mlp.{it}", h) for it in ("gate_proj", "up_proj"))
        x += linear(weights, f"{layer}.mlp.down_proj", jax.nn.silu(gate) * up)
        updated.append(cache)
    return linear(weights, config.head, normalise(config, weights, "model.norm", x[-1])), updated
