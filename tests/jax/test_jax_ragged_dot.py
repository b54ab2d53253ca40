"""`ragged_dot` and its gradients do only each group's work, and give stock JAX's results."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax_checks import close, matches_stock, normal

SIZES = {
    "even": [32] * 8,
    "uneven": [1, 0, 100, 7, 0, 0, 131, 17],
    "all in one": [0, 0, 256, 0],
    "short of the rows": [20, 3, 0, 41, 5],
    "past the rows": [200, 30, 100, 9],
    "none": [0, 0, 0],
    "more groups than rows": [0, 1] * 150,
}


def with_gradients(x, weights, sizes, cotangent):
    product = lambda x, w: lax.ragged_dot(x, w, sizes, precision="highest")
    y, back = jax.vjp(product, x, weights)
    return y, *back(cotangent)


@pytest.mark.parametrize("sizes", SIZES.values(), ids=SIZES)
@pytest.mark.parametrize("rows", [256, 251, 3])
def test_results_and_gradients_are_stocks(sizes, rows):
    x, weights = normal(0, rows, 40), normal(1, len(sizes), 40, 24)
    matches_stock(with_gradients, x, weights, np.int32(sizes), normal(2, rows, 24))


@pytest.mark.parametrize("last", [np.uint32(2**31), np.int32(2**31 - 1), np.int8(127)])
def test_a_huge_group_takes_the_rows_that_are_left(last):
    x, weights, sizes = normal(0, 100, 8), normal(1, 3, 8, 4), np.array([1, 2, last], last.dtype)
    want = np.concatenate([it @ w for it, w in zip(np.split(x, [1, 3]), weights, strict=True)])
    close(lax.ragged_dot(x, weights, sizes, precision="highest"), want)


def test_half_types_are_summed_in_f32():
    x, weights, cotangent = (
        it.astype(jnp.bfloat16)
        for it in (normal(0, 512, 64), normal(1, 4, 64, 32), normal(2, 512, 32))
    )
    sizes = np.int32([400, 0, 100, 12])
    wide = with_gradients(x.astype("f"), weights.astype("f"), sizes, cotangent.astype("f"))
    for got, want in zip(jax.jit(with_gradients)(x, weights, sizes, cotangent), wide, strict=True):
        assert got.dtype == jnp.bfloat16
        close(np.asarray(got, "f"), want, 2**-8)


def test_batches_keep_stocks_rule():
    sizes = np.int32([[5, 0, 11], [1, 8, 7]])
    product = jax.vmap(lambda *inputs: lax.ragged_dot(*inputs, precision="highest"))
    matches_stock(product, normal(0, 2, 16, 8), normal(1, 2, 3, 8, 4), sizes)


def in_a_loop(x, weights, sizes):
    return lax.fori_loop(0, 7, lambda _, x: jnp.tanh(lax.ragged_dot(x, weights, sizes)), x)


@pytest.mark.idle
@pytest.mark.parametrize("product", [lax.ragged_dot, in_a_loop])
@pytest.mark.parametrize(("groups", "stored"), [(3, "float32"), (8, "float32"), (8, "bfloat16")])
def test_no_tile_has_a_copy_of_the_weights(product, groups, stored):
    shapes = [((8192, 1024), "float32"), ((groups, 1024, 1024), stored), ((groups,), "int32")]
    compiled = jax.jit(product).lower(*(jax.ShapeDtypeStruct(*it) for it in shapes)).compile()
    # A copy for each tile of 128 rows would take over 256 MiB.
    assert compiled.memory_analysis().temp_size_in_bytes < 128 << 20
