"""Attention and its gradients, at sizes where a GPU with tensor cores never stores the scores."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax_checks import matches_stock, normal, with_gradients

LENGTH = 200
attend = jax.nn.dot_product_attention


def left_padded(q, k, v):
    """The first rows see no key at all, so they weigh every key alike, later ones included."""
    mask = np.arange(LENGTH) >= np.array([0, 70])[:, None]
    return attend(q, k, v, mask=mask[:, None, None], is_causal=True)


def biased(q, k, v):
    return attend(q, k, v, bias=normal(7, 1, 4, LENGTH, LENGTH).astype(q.dtype))


def capped_with_dropout(q, k, v):
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], 2) for x in (k, v))
    weights = jax.nn.softmax(5 * jnp.tanh(jnp.einsum("bthd,bshd->bhts", q, k) / 30))
    kept = jax.random.bernoulli(jax.random.key(0), 0.9, weights.shape)
    return jnp.einsum("bhts,bshd->bthd", jnp.where(kept, weights / 0.9, 0), v)


VARIANTS = {
    "plain": attend,
    "causal": partial(attend, is_causal=True),
    "sliding": partial(attend, local_window_size=(40, 10)),
    "left_padded": left_padded,
    "biased": biased,
    "capped_with_dropout": capped_with_dropout,
}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(
    ("dtype", "key_heads", "tol"), [("bfloat16", 2, 3e-2), ("float32", 4, 3e-3)]
)
def test_attention(variant, dtype, key_heads, tol):
    heads = (4, key_heads, key_heads)
    inputs = [normal(seed, 2, LENGTH, count, 40).astype(dtype) for seed, count in enumerate(heads)]
    with jax.default_matmul_precision("default"):
        matches_stock(with_gradients(VARIANTS[variant]), *inputs, tol=tol)
