"""Ranks of long rows, which are selected and not sorted."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest


@pytest.mark.parametrize("shape", [(1, 200_003), (130, 1100)])
def test_quantiles_of_long_rows_are_numpys(shape: tuple[int, int]) -> None:
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    np.testing.assert_array_equal(jnp.median(x, axis=1), np.median(x, axis=1))
    x[x > 1] = np.nan
    actual = jnp.nanquantile(x, 0.25, axis=1, method="lower")
    np.testing.assert_array_equal(actual, np.nanquantile(x, 0.25, axis=1, method="lower"))


def test_a_rank_has_the_bits_of_a_stable_sort() -> None:
    values = np.array([-1, -0.0, 0.0, 2, np.nan, -np.nan], np.float32)
    x = np.random.default_rng(0).choice(values, 150_000)
    expected = x[np.argsort(x, kind="stable")].view(np.uint32)
    at = jax.jit(lambda x, rank: jnp.sort(x)[rank])
    for rank in [*range(0, len(x), 4999), len(x) - 1]:
        assert np.asarray(at(x, rank)).view(np.uint32) == expected[rank]
