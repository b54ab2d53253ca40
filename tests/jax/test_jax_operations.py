"""Families of ops against stock JAX, or against their own definitions."""

from functools import partial

import jax
import jax.numpy as jnp
import millstream
import numpy as np
import pytest
from jax import lax
from jax.experimental import sparse
from jax_checks import close, equal, f64, matches_stock, normal, with_gradients

CASES = {
    "cumulative": lambda x: (jnp.cumsum(x, 1), lax.cummax(x, 0, reverse=True), lax.cumlogsumexp(x)),
    "sorting": lambda x: (jnp.sort(x, 0), jnp.argsort(x.round()), lax.top_k(x, 3)),
    "approximate top k": lambda x: lax.approx_min_k(x, 2, reduction_dimension=0),
    "special functions": lambda x: (lax.erf(x), lax.erfc(x), lax.lgamma(x * x + 1), jnp.arctan(x)),
    "clamp": lambda x: lax.clamp(-0.5, x, jnp.abs(x[::-1]) + 0.1),
    "branches": lambda x: [
        lax.switch(i + (x[0, 0] > 9), [jnp.sin, lambda y: y + x, jnp.abs], x) for i in (-1, 1, 7)
    ],
    "constant booleans": lambda x: jnp.where(np.arange(21) % 3 == 1, x, 0),
    "narrow types": lambda x: [
        (x * 3).astype(dtype).astype(float)
        for dtype in (jnp.int4, jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.float16)
    ],
    "mixed product": lambda x: lax.dot(
        x.astype(jnp.int8), x.T.astype(jnp.int8), preferred_element_type=jnp.int32
    ),
    "fft": lambda x: (jnp.fft.fftn(x), jnp.fft.irfft2(jnp.fft.rfft2(x), x.shape)),
    "random": lambda x: [
        x + jax.random.normal(jax.random.key(3, impl=impl), x.shape)
        for impl in ("threefry2x32", "rbg")
    ],
    "segments": lambda x: jax.ops.segment_max(x, jnp.arange(13) % 4, 4),
}


@pytest.mark.parametrize("name", CASES)
def test_family(name):
    matches_stock(CASES[name], normal(0, 13, 21))


def definite(x):
    return x @ x.mT.conj() + x.shape[-1] * jnp.eye(x.shape[-1])


MATRIX_FUNCTIONS = {
    "cholesky": lambda x: jnp.linalg.cholesky(definite(x)),
    "solve": lambda x: jnp.linalg.solve(definite(x) + x, x),
    "determinant": lambda x: jnp.linalg.slogdet(x)[1],
    "qr": lambda x: jnp.concatenate(jnp.linalg.qr(x), -1),
    "eigh": lambda x: jnp.linalg.eigvalsh(definite(x)),
    "svd": lambda x: jnp.linalg.svdvals(x[..., :-2]),
    "pinv": lambda x: jnp.linalg.pinv(x[..., :-3, :]),
}


@pytest.mark.parametrize("name", MATRIX_FUNCTIONS)
@pytest.mark.parametrize(("shape", "unit"), [((3, 5, 5), 1j), ((37, 37), 0)])
def test_matrix_function_and_gradient(name, shape, unit):
    x = normal(0, *shape) + unit * normal(1, *shape)
    matches_stock(with_gradients(MATRIX_FUNCTIONS[name]), x, tol=2e-3)


def test_eig_satisfies_its_definition():
    x = normal(0, 2, 6, 6)
    values, vectors = map(np.asarray, jnp.linalg.eig(x))
    close(x @ vectors, vectors * values[:, None])
    close(np.linalg.norm(vectors, axis=1), np.ones((2, 6)))


def test_a_conjugate_pair_has_lapacks_order():
    for turn in (2, -2):
        close(jnp.linalg.eigvals(jnp.array([[1.0, turn], [-turn, 1]])), [1 + 2j, 1 - 2j])


@pytest.mark.parametrize("shape", [(5, 32, 2), (5, 2, 32), (5, 9, 8)])
def test_each_full_svd_of_a_batch_is_orthogonal(shape):
    u, _, v = map(np.asarray, jnp.linalg.svd(normal(0, *shape)))
    for factor in (u, v):
        close(factor.mT @ factor, np.broadcast_to(np.eye(factor.shape[-1]), factor.shape))


@pytest.mark.parametrize("size", [1, 2, 30])
@pytest.mark.parametrize("unit", [0, 1j])
def test_tridiagonal_solves_pivot(size, unit):
    lower, middle, upper = normal(0, 3, 4, size) + unit * normal(1, 3, 4, size)
    middle[:, 1::2] = 0
    sides = normal(2, 4, size, 3).astype(middle.dtype)
    solve = with_gradients(lax.linalg.tridiagonal_solve)
    matches_stock(solve, lower, middle, upper, sides, tol=2e-3)


def test_a_singular_tridiagonal_system_gives_nan_unless_perturbed():
    ones = jnp.ones(2)
    solve = partial(lax.linalg.tridiagonal_solve, ones, ones, ones, jnp.array([[1.0], [2.0]]))
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        assert np.isnan(solve()).all()
    x = f64(solve(perturb_singular=True))[:, 0]
    close(abs(x) / np.linalg.norm(x), [0.5**0.5] * 2)


@pytest.mark.parametrize(
    "function",
    [
        jax.scipy.linalg.schur,
        jax.scipy.linalg.hessenberg,
        lax.linalg.tridiagonal,
        partial(jax.scipy.linalg.qr, pivoting=True),
    ],
)
def test_factorisations_that_stock_jax_runs(function):
    matches_stock(function, normal(0, 6, 6))


def test_stateful_random_numbers_differ_between_runs():
    draw = jax.jit(lambda low: lax.rng_uniform(low, np.float32(5), (4000,)))
    first, second = f64(draw(np.float32(3))), f64(draw(np.float32(3)))
    assert 3 <= first.min() < 3.1 and 4.9 < first.max() < 5
    assert (first != second).mean() > 0.99


def test_shard_map_on_the_one_device():
    mesh, rows = jax.make_mesh((1,), ("i",)), jax.P("i")
    total = jax.shard_map(
        lambda x: lax.psum(x, "i") + lax.axis_index("i"), mesh=mesh, in_specs=rows, out_specs=rows
    )
    x = jax.device_put(np.arange(4), jax.NamedSharding(mesh, rows))
    equal(jax.jit(total)(x), np.arange(4))


def test_real_transforms_of_odd_length_keep_their_rows_apart():
    x = normal(0, 11, 101)
    x[1], x[2], x[4, 7], x[7] = 0, 1e-12 * x[2], np.nan, 1e30 * x[7]
    got = np.asarray(jnp.fft.rfft(x))
    assert np.isnan(got[4]).all()
    for row in set(range(11)) - {4}:
        close(got[row], np.fft.rfft(f64(x[row])), 1e-5)


def test_spectra_of_low_rank_and_of_many_scales():
    steps = np.arange(333)
    graded = np.diag(1e-8**steps)
    graded += np.roll(graded, -1, 0) * (steps > 0) + (np.roll(graded, -1, 0) * (steps > 0)).T
    x = np.stack([1.0 * (steps // 20 == steps[:, None] // 20), graded])
    with jax.enable_x64():
        values, vectors = map(np.asarray, jnp.linalg.eigh(x))
        u, singular, v = map(np.asarray, jnp.linalg.svd(x))
    close(vectors * values[:, None] @ vectors.swapaxes(1, 2), x, 1e-11)
    close(u * singular[:, None] @ v, x, 1e-11)


@pytest.mark.parametrize("size", [40, 333])
@pytest.mark.usefixtures("own_factorisations")
def test_clustered_spectra(size):
    basis = np.linalg.qr(f64(normal(0, size, size)))[0]
    steps = np.arange(size)
    spectra = np.stack([steps // 20, 1 + 1e-7 * steps, 0.5**steps, steps == 0, steps % 2 - 0.5])
    x = np.concatenate([basis * spectra[:, None] @ basis.T, np.ones((1, size, size))])
    x = x.astype(np.float32)
    values, vectors = map(f64, jnp.linalg.eigh(x))
    close(jax.jit(jnp.linalg.eigvalsh)(x), np.linalg.eigvalsh(f64(x)))
    u, singular, v = map(f64, jnp.linalg.svd(x))
    for at, matrix in enumerate(x):
        # Rounding errors go with the matrix's norm, which may be `size` times its largest element.
        tolerance = max(1e-4, 2e-6 * np.linalg.norm(matrix, 2) / np.abs(matrix).max())
        close(vectors[at] * values[at] @ vectors[at].T, matrix, tolerance)
        close(u[at] * singular[at] @ v[at], matrix, tolerance)
        for factor in (vectors, u, v):
            close(factor[at].T @ factor[at], np.eye(size))


@pytest.mark.parametrize("size", [2, 7])
@pytest.mark.parametrize("spacing", [1, 2])
def test_a_window_skips_its_padding_whatever_the_combiner(size, spacing):
    def pool(x, start, combine):
        padding = [(0, 0), (size, 1)]
        return lax.reduce_window(x, start, combine, (1, size), (1, 2), padding, (1, spacing))

    def pools(x, start):
        sums = jax.jvp(lambda x: pool(x, np.float32(1), lambda a, b: a + b), [x], [x])
        products = pool(1 + 0.1j * x, np.complex64(2), lax.mul)
        return sums, products, pool(x, start, lambda a, b: a + b + a * b / 64)

    matches_stock(pools, normal(0, 3, 50), np.float32(0.5))


@pytest.mark.parametrize("sides", [(), (5,)])
def test_a_product_with_compressed_rows_is_generated(sides):
    dense = normal(0, 90, 70) * (normal(1, 90, 70) > 0.5) * (np.arange(90) % 7 > 0)[:, None]
    matrix, x = sparse.BCSR.fromdense(dense), normal(2, 70, *sides)
    matches_stock(lambda a, x: a @ x, matrix, x)
    if jax.default_backend() == "cpu":
        assert "scatter" in millstream.explain(lambda a, x: a @ x, matrix, x).text
