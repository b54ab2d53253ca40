"""Products read half-precision and quantised weights where they are, with no wider copy."""

from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax_checks import close, f64, normal

pytestmark = pytest.mark.skipif("on=cpu" not in repr(jax.devices()[0]), reason="a CPU's schedules")

GROUP = 32


def stored(seed, dtype, width, transposed):
    """Levels, and a scale for each group of them along the sum. Halves have no scales."""
    levels = np.random.default_rng(seed).integers(-7, 8, (width, width), np.int8)
    if dtype == "bfloat16":
        return (levels.astype(dtype),)
    groups = (width, -1, GROUP) if transposed else (-1, GROUP, width)
    levels = levels.astype(dtype).reshape(groups)
    shape = [1 if size == GROUP else size for size in levels.shape]
    return levels, normal(seed, *shape).astype(jnp.bfloat16)


def widened(parts, width, transposed, widen=lambda it: it.astype("float32")):
    levels, *scales = map(widen, parts)
    matrix = (levels * scales[0] if scales else levels).reshape(width, width)
    return matrix.T if transposed else matrix


def scratch_bytes(compiled):
    return compiled.memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize("dtype", ["bfloat16", "int8", "int4", "float8_e4m3fn"])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("rows", [1, 3, 20])
def test_a_product_decodes_its_weights(dtype, transposed, rows):
    width = 608
    x, parts = normal(0, rows, width), stored(1, dtype, width, transposed)
    product = jax.jit(lambda x, parts: x @ widened(parts, width, transposed))
    compiled = product.lower(x, parts).compile()
    close(compiled(x, parts), f64(x) @ widened(parts, width, transposed, f64))
    assert scratch_bytes(compiled) < width * width


@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
def test_a_loop_neither_widens_nor_joins_large_weights(dtype):
    width, trips = 3072, 16
    x, weights = normal(0, 2, width), [stored(seed, dtype, width, False) for seed in range(4)]

    def run(x, weights):
        step = lambda _, x: sum(x @ widened(it, width, False) for it in weights) / width
        return lax.fori_loop(0, trips, step, x)

    compiled = jax.jit(run).lower(x, weights).compile()
    total = sum(widened(it, width, False) for it in weights) / width
    close(compiled(x, weights), reduce(np.matmul, [total] * trips, f64(x)))
    assert scratch_bytes(compiled) < width * width
