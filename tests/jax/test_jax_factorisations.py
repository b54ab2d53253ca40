"""Each promise of each factorisation, on the matrices that break them.

Errors are in units of the type's epsilon times the square root of the longer side.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

BOUND = 20
pytestmark = pytest.mark.usefixtures("own_factorisations")


def families(rows, columns, dtype, seed=0):
    """Matrices by name: structured, graded and rank-deficient."""
    random, least = np.random.default_rng(seed), min(rows, columns)
    i, j = np.indices((rows, columns))
    digits = np.finfo(dtype).precision

    def normal(*shape):
        real, imaginary = random.standard_normal((2, *shape))
        return real + 1j * imaginary if np.dtype(dtype).kind == "c" else real

    def with_values(values):
        u, v = (np.linalg.qr(normal(side, least))[0] for side in (rows, columns))
        return u * values @ v.conj().T

    def graded(count, decades):
        return np.logspace(0, -decades, count)

    dense, few = normal(rows, columns), max(least // 8, 1)
    matrices = {
        "random": dense,
        "huge": dense * np.finfo(dtype).max ** 0.7,
        "tiny": dense * np.finfo(dtype).tiny ** 0.6,
        "barely normal": dense * np.finfo(dtype).tiny / np.finfo(dtype).eps ** 0.8,
        "zero": 0 * i,
        "ones": 1 + 0 * i,
        "identity": i == j,
        "checkerboard": (i + j) % 2,
        "blocks": i // 5 == j // 5,
        "counting": i * columns + j,
        "triangle": i <= j,
        "cycle": i == (j + 1) % rows,
        "jordan": (i == j) | (i + 1 == j),
        "shift": i + 1 == j,
        "second differences": 2 * (i == j) - (abs(i - j) == 1),
        "wilkinson": abs(i - least // 2) * (i == j) + (abs(i - j) == 1),
        "hilbert": 1 / (i + j + 1),
        "gaussian kernel": np.exp(-(((i - j) / 6) ** 2)),
        "vandermonde": (i / rows) ** j,
        "sparse": random.random((rows, columns)) < 1.5 / least,
        "low rank": normal(rows, few) @ normal(few, columns),
        "repeated columns": dense[:, random.integers(few + 1, size=columns) % columns],
        "zero rows": dense * (i % 3 == 0),
        "graded rows": dense * graded(rows, 2 * digits)[:, None],
        "graded columns": dense * random.permutation(graded(columns, 2 * digits)),
        "rising": dense * np.outer(graded(rows, digits), graded(columns, digits))[::-1, ::-1],
        "falling": dense * np.outer(graded(rows, 3.7 * digits), graded(columns, 3.7 * digits)),
        "steep columns": dense * graded(columns, 5 * digits),
        "graded values": with_values(graded(least, 2 * digits)),
        "clusters": with_values(1 + np.arange(least) % 2 + graded(least, 1) * 10.0**-digits),
        "similar to random": dense * 2.0 ** (i % 24 - j % 24),
        "nearly triangular": np.triu(dense) + np.tril(dense, -1) * 10.0 ** (-3 * digits),
    }
    return {name: np.asarray(matrix).astype(dtype) for name, matrix in matrices.items()}


def adjoint(a):
    return a.conj().swapaxes(-1, -2)


def distance(got, want, size=1):
    return np.linalg.norm(got - want, 2) / (size or 1) if np.isfinite(got).all() else np.inf


def norm(a):
    return np.linalg.norm(a, 2)


def skew(basis):
    return distance(adjoint(basis) @ basis, np.eye(basis.shape[1]))


def broken_unless(holds):
    return 0 if np.all(holds) else np.inf


def check_svd(a, u, values, v, thin_u, thin_values, thin_v, alone):
    exact, least = np.linalg.svd(a, compute_uv=False), len(values)
    lists = np.stack([values, thin_values, alone])
    return {
        "order": broken_unless(np.diff(lists, append=0) <= 0),
        "values": np.abs(lists - exact).max() / (exact[0] or 1),
        "orthogonality": max(map(skew, [u, adjoint(v), thin_u, adjoint(thin_v)])),
        "residual": distance(u[:, :least] * values @ v[:least], a, exact[0]),
        "thin residual": distance(thin_u * thin_values @ thin_v, a, exact[0]),
    }


def check_eigh(a, values, vectors, alone):
    lists = np.stack([values, alone])
    return {
        "order": broken_unless(np.diff(lists) >= 0),
        "values": np.abs(lists - np.linalg.eigvalsh(a)).max() / (norm(a) or 1),
        "orthogonality": skew(vectors),
        "residual": distance(a @ vectors, vectors * values, norm(a)),
    }


def check_eig(a, values, left, right):
    residuals = np.hstack([a @ right - right * values, adjoint(a) @ left - left * values.conj()])
    return {
        "lengths": np.abs(np.linalg.norm(np.hstack([left, right]), axis=0) - 1).max(),
        "residual": np.linalg.norm(residuals / (norm(a) or 1), axis=0).max(),
        "trace": abs(values.sum() - a.trace()) / (norm(a) or 1) / len(a) ** 0.5,
    }


def check_qr(a, q, r):
    return {
        "triangle": broken_unless(np.tril(r, -1) == 0),
        "orthogonality": skew(q),
        "residual": distance(q @ r, a, norm(a)),
    }


def check_lu(a, factors, _, order):
    least = min(a.shape)
    lower, upper = np.tril(factors, -1)[:, :least] + np.eye(len(a), least), np.triu(factors)[:least]
    return {
        "multipliers": broken_unless(np.abs(lower) < 1.42),
        "permutation": broken_unless(np.sort(order) == np.arange(len(a))),
        "residual": distance(lower @ upper, a[order], norm(np.abs(lower) @ np.abs(upper))),
    }


def check_cholesky(a, factor):
    return {
        "triangle": broken_unless(np.triu(factor, 1) == 0),
        "diagonal": broken_unless(factor.diagonal().real > 0),
        "residual": distance(factor @ adjoint(factor), a, norm(a)),
    }


def hermitian(a):
    return (a + adjoint(a)) / 2


def definite(a):
    a = hermitian(a)
    return a + np.eye(len(a)) * (1.001 * float(norm(a.astype(complex))) or 1)


def all_svds(a):
    svd = jnp.linalg.svd
    return *svd(a), *svd(a, full_matrices=False), svd(a, compute_uv=False)


# What each takes, what it computes, and its promises.
FACTORISATIONS = {
    "svd": (np.asarray, all_svds, check_svd),
    "eigh": (hermitian, lambda a: (*jnp.linalg.eigh(a), jnp.linalg.eigvalsh(a + 0)), check_eigh),
    "eig": (np.asarray, lax.linalg.eig, check_eig),
    "qr": (np.asarray, lambda a: jnp.linalg.qr(a, "complete"), check_qr),
    "lu": (np.asarray, lax.linalg.lu, check_lu),
    "cholesky": (definite, lambda a: [jnp.linalg.cholesky(a)], check_cholesky),
}


def errors(name, rows, columns, dtype, seed=0, copies=1):
    """The error in each promise, for each family."""
    prepare, function, check = FACTORISATIONS[name]
    matrices = families(rows, columns, dtype, seed)
    batch = np.stack([prepare(a).astype(dtype) for a in matrices.values()] * copies)
    with jax.enable_x64(np.finfo(dtype).bits == 64):
        results = [np.asarray(result) for result in jax.jit(function)(batch)]
    unit = np.finfo(dtype).eps * max(rows, columns) ** 0.5
    found = {}
    for family, *arrays in zip(matrices, batch, *results, strict=False):
        wide = [x if x.dtype.kind == "i" else x.astype(np.result_type(x, float)) for x in arrays]
        finite = all(np.isfinite(x).all() for x in wide)
        promises = check(*wide) if finite else {"finiteness": np.inf}
        found |= {(family, promise): float(error / unit) for promise, error in promises.items()}
    return found


def test_small_singular_values_of_a_diagonal_keep_their_digits():
    exact = np.logspace(0, -12, 70, dtype="f")
    shuffled = np.diag(np.random.default_rng(0).permutation(exact))
    np.testing.assert_allclose(jnp.linalg.svdvals(shuffled), exact, rtol=1e-5)


def test_a_truncated_svd_of_a_checkerboard():
    i = np.arange(48)
    values = jnp.linalg.svd(((i[:, None] + i) % 2).astype("f"))[1]
    np.testing.assert_allclose(values[:3], [24, 24, 0], atol=1e-3)


# Many matrices of up to six rows are generated code everywhere. Above 24, the CPU's SVD divides.
SIZES = [
    (5, 5, "f4", 2),
    (13, 13, "f4", 1),
    (48, 48, "f4", 1),
    (33, 33, "c8", 1),
    (27, 27, "f8", 1),
]
OBLONG = [(70, 33, "f4", 1), (26, 37, "c8", 1)]
CASES = [(name, *size) for name in FACTORISATIONS for size in SIZES] + [
    (name, *size) for name in ("svd", "qr", "lu") for size in OBLONG
]


@pytest.mark.parametrize(("name", "rows", "columns", "dtype", "copies"), CASES)
def test_each_promise_holds(name, rows, columns, dtype, copies):
    found = errors(name, rows, columns, dtype, copies=copies)
    assert not {case: error for case, error in found.items() if not error < BOUND}


@pytest.mark.parametrize("name", ["svd", "eigh", "eig"])
def test_each_promise_holds_at_a_size_that_divides_several_times(name):
    found = errors(name, 110, 110, "f4", seed=1)
    assert not {case: error for case, error in found.items() if not error < BOUND}


@pytest.mark.parametrize("dtype", ["f4", "c8"])
def test_eig_is_not_misled_by_scales_or_by_order(dtype):
    matrices = families(24, 24, dtype)
    jordan = matrices["jordan"][:, ::-1][::-1]
    batch = np.stack([matrices["similar to random"], jordan])
    exact = np.linalg.eigvals(matrices["random"].astype(complex))
    for scaled, defective in [jnp.linalg.eigvals(batch), jnp.linalg.eig(batch)[0]]:
        assert np.abs(np.asarray(scaled) - exact[:, None]).min(1).max() < 1e-3
        np.testing.assert_array_equal(defective, 1)


@pytest.mark.parametrize(("size", "dtype"), [(20, "c8"), (40, "c8"), (20, "c16")])
@pytest.mark.parametrize("seed", range(4))
def test_eig_bears_products_that_underflow(size, dtype, seed):
    found = errors("eig", size, size, dtype, seed)
    assert not {case: error for case, error in found.items() if not error < BOUND}


@pytest.mark.idle
def test_the_generated_forms_keep_them_too(python):
    """They are what a GPU runs."""
    tests = [
        __file__,
        "-q",
        "-p",
        "no:cacheprovider",
        "-k",
        "(48 or 70 or misled) and not generated",
    ]
    program = f"import pytest; raise SystemExit(pytest.main({tests}))"
    done = python(program, MILLSTREAM_DEVICE="cpu", MILLSTREAM_LIBRARIES="off")
    assert done.returncode == 0, done.stdout[-2000:]
