"""Kinds of fault that users have reported in other JAX back ends."""

import gc
import os
import signal
import threading
import time

import jax
import jax.numpy as jnp
import millstream
import numpy as np
import pytest
from jax import lax
from jax_checks import close, equal, f64, normal


def resident_mib():
    if not os.path.exists("/proc/self/statm"):
        pytest.skip("needs /proc to read resident memory")
    gc.collect()
    with open("/proc/self/statm") as f:
        return int(f.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def test_column_update_lands_in_the_column():
    """Wrong result: an update to one column is written along a row."""
    x, col = normal(0, 5, 5), normal(1, 5)
    want = x.copy()
    want[:, 3] = col
    equal(jax.jit(lambda a, c: a.at[:, 3].set(c))(x, col), want)


def test_batched_gather_uses_each_rows_indices():
    """Wrong result: a batched gather reads every row from the first batch entry."""
    x, idx = normal(0, 4, 3, 7), np.random.default_rng(1).integers(0, 7, (4, 3, 2), np.int32)
    equal(jax.jit(lambda a, i: jnp.take_along_axis(a, i, 2))(x, idx), np.take_along_axis(x, idx, 2))


def test_out_of_range_scatter_is_dropped():
    """Wrong result: an update that should be dropped spills into the next batch entry."""
    x, upd = normal(0, 3, 5, 2), normal(1, 3, 2, 2)
    idx = np.array([[5, 2], [3, 6], [4, 5]], np.int32)
    put = jax.vmap(lambda a, i, u: a.at[i].set(u, mode="drop"))
    want, kept = x.copy(), np.ones_like(x)
    for b, j in zip(*np.nonzero(idx < 5), strict=True):
        want[b, idx[b, j]], kept[b, idx[b, j]] = upd[b, j], 0
    equal(jax.jit(put)(x, idx, upd), want)
    equal(jax.jit(jax.grad(lambda a, i, u: put(a, i, u).sum()))(x, idx, upd), kept)


def test_nan_aware_mean_per_column():
    """Wrong result: a NaN-skipping mean miscounts its elements and returns infinities."""
    x = normal(0, 4, 11)
    per_column = jax.jit(jax.vmap(jnp.nanmean, in_axes=1))
    close(per_column(x), f64(x).mean(0))
    x[1, 2] = x[0, 9] = x[3, 9] = np.nan
    close(per_column(x), np.nanmean(f64(x), 0))
    equal(np.isnan(jnp.max(x, 0)), np.isnan(x).any(0))


def test_zero_sized_arrays():
    """Crash: an array with a zero-length dimension segfaults."""
    equal(jnp.full((2, 0, 5), 3, jnp.int8), np.empty((2, 0, 5)))
    e = jnp.zeros((0, 3))
    equal(e.sum(0), np.zeros(3))
    equal(e.T @ e, np.zeros((3, 3)))
    equal(jnp.concatenate([e, jnp.ones((2, 3))]), np.ones((2, 3)))


def test_tile_of_bytes():
    """Crash: tiling uint8 data goes through a rank-six reshape that aborts."""
    x = np.arange(244, 256, dtype=np.uint8).reshape(2, 2, 3)
    equal(jnp.tile(x, (3, 5, 2)), np.tile(x, (3, 5, 2)))


def test_indexing_by_the_loop_counter():
    """Crash: indexing with a loop-carried value inside while or scan segfaults."""
    x = normal(0, 7, 4)

    @jax.jit
    def both(a, n):
        total = lax.while_loop(
            lambda s: s[0] < n, lambda s: (s[0] + 1, s[1] + a[s[0]]), (0, jnp.zeros(4))
        )[1]
        return total, lax.scan(lambda c, i: (c, a[i, 1:3]), 0, jnp.arange(6, -1, -1))[1]

    total, parts = both(x, 5)
    close(total, f64(x[:5]).sum(0))
    equal(parts, x[::-1, 1:3])


def test_gradient_of_a_very_long_scan():
    """Crash: a scan of tens of thousands of steps exhausts the device's allocation count."""
    xs, n = np.abs(normal(0, 20000, 4)), 20000
    total = lambda h0, xs: lax.scan(lambda h, x: (0.5 * h + x,) * 2, h0, xs)[1].sum()
    g0, gx = jax.jit(jax.grad(total, (0, 1)))(np.zeros(4, np.float32), xs)
    close(g0, np.ones(4))
    close(gx, np.repeat(2 * (1 - 0.5 ** np.arange(n, 0, -1.0))[:, None], 4, 1))


def test_reusing_a_deleted_buffer_raises():
    """Crash: passing a buffer that was already given away segfaults instead of raising."""
    fn, x = jax.jit(lambda a: a * 3, donate_argnums=0), jnp.arange(6.0) + 1
    y = fn(x)
    assert x.is_deleted()
    with pytest.raises((RuntimeError, ValueError)):
        fn(x).block_until_ready()
    equal(y, 3 * np.arange(1.0, 7.0))


def test_einsum_with_several_contracted_axes():
    """Missing op: a dot with permuted batch axes and two contracted axes is refused."""
    a, b = normal(0, 3, 4, 5, 2), normal(1, 5, 6, 3, 4)
    for spec in ("pqrs,rtpq->rts", "pqrs,rtpq->qrp"):
        close(jnp.einsum(spec, a, b), np.einsum(spec, f64(a), f64(b)))


def test_reduce_with_two_operands():
    """Missing op: a reduction over two arrays with a custom combiner is refused."""
    x, k = normal(0, 6, 37), np.random.default_rng(1).integers(0, 1 << 20, (6, 37), np.int32)
    combine = lambda p, q: (jnp.minimum(p[0], q[0]), p[1] ^ q[1])
    low, parity = jax.jit(
        lambda *a: lax.reduce(a, (np.float32(np.inf), np.int32(0)), combine, (1,))
    )(x, k)
    equal(low, x.min(1))
    equal(parity, np.bitwise_xor.reduce(k, 1))


def test_cholesky_and_linear_solves():
    """Missing op: Cholesky factors and triangular solves are refused."""
    m, b = normal(0, 12, 12), normal(1, 12, 3)
    a = m @ m.T + 12 * np.eye(12, dtype=np.float32)
    close(jnp.linalg.cholesky(a), np.linalg.cholesky(f64(a)))
    close(jnp.linalg.solve(a, b), np.linalg.solve(f64(a), f64(b)))
    close(jnp.linalg.inv(a), np.linalg.inv(f64(a)))


def test_eigenvalues_and_least_squares():
    """Missing op: eigh, and the SVD and least squares built on it, have no lowering."""
    m, b = normal(0, 14, 5), normal(1, 14)
    close(jnp.linalg.eigh(m.T @ m)[0], np.linalg.eigvalsh(f64(m).T @ m))
    close(jnp.linalg.lstsq(m, b)[0], np.linalg.lstsq(f64(m), f64(b), rcond=None)[0])


def test_embedding_gradient_with_repeated_rows():
    """Missing op: the scatter in an embedding table's gradient does not compile."""
    table, ids = normal(0, 5, 3), np.array([[4], [1], [4], [0], [4]], np.int32)
    got = jax.jit(jax.grad(lambda t, i: (jnp.take(t, i, axis=0) ** 2).sum()))(table, ids)
    close(got, 2 * f64(table) * np.bincount(ids.ravel(), minlength=5)[:, None])


def test_float64():
    """Missing dtype: float64 aborts, or is narrowed to float32."""
    a = np.random.default_rng(0).standard_normal((9, 9))
    with jax.enable_x64(True):
        assert float(jnp.asarray(1.0) + 2.0**-45) == 1 + 2.0**-45
        close(jnp.sin(jnp.asarray(a) @ a), np.sin(a @ a), 1e-12)


def test_complex_arithmetic_and_fft():
    """Missing dtype: complex numbers, and so FFTs, are refused."""
    z = normal(0, 12, 7) + 1j * normal(1, 12, 7)
    wide = z.astype(np.complex128)
    close(
        jax.jit(lambda a: jnp.exp(a) * a.conj() / (a + 5))(z),
        np.exp(wide) * wide.conj() / (wide + 5),
    )
    close(jnp.fft.fft2(z), np.fft.fft2(wide))
    close(jnp.fft.irfft(jnp.fft.rfft(z.real), 7), wide.real)


def test_host_callbacks():
    """Missing feature: debug and pure callbacks cannot be lowered for the device."""
    seen, x = [], normal(0, 5)

    @jax.jit
    def fn(a):
        jax.debug.callback(lambda v: seen.append(np.array(v)), a * 2)
        return jax.pure_callback(np.sort, jax.ShapeDtypeStruct(a.shape, a.dtype), a) + 1

    close(fn(x), np.sort(x) + 1)
    jax.effects_barrier()
    assert len(seen) == 1
    equal(seen[0], x * 2)


def test_strided_host_arrays():
    """Missing feature: host arrays that are not C-contiguous cannot be transferred."""
    x = normal(0, 4, 6, 5)
    for view in (
        x.transpose(2, 0, 1),
        x[::2, 1:, ::3],
        x[::-1],
        np.asfortranarray(x),
        np.broadcast_to(x[0], x.shape),
    ):
        equal(jax.device_put(view) * 2, view * 2)


def test_counted_loop_is_one_execution():
    """Slowness: each iteration of a counted loop waits for a host round trip."""
    fn = jax.jit(lambda v: lax.fori_loop(0, 5000, lambda i, s: (s * 5 + i) % 1009, v))
    want = x = np.arange(32, dtype=np.int32)
    for i in range(5000):
        want = (want * 5 + i) % 1009
    before = millstream.stats()["executions"]
    equal(fn(x), want)
    assert millstream.stats()["executions"] == before + 1


def test_repeated_calls_do_not_leak():
    """Leak: every call of a compiled function leaves some memory behind."""
    fn, x = jax.jit(lambda a: a + 1), jnp.zeros(1024)
    for _ in range(2000):
        x = fn(x)
    x.block_until_ready()
    before = resident_mib()
    for _ in range(40):
        for _ in range(1000):
            x = fn(x)
        x.block_until_ready()
    assert resident_mib() - before < 8  # about 200 bytes a call
    equal(x, np.full(1024, 42000.0))


def test_one_interrupt_stops_a_step_loop():
    """Life cycle: Ctrl-C during a loop of compiled steps is swallowed."""
    fn, x = jax.jit(lambda a: jnp.tanh(a @ a)), normal(0, 64, 64) / 8
    fn(x).block_until_ready()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer = threading.Timer(0.2, signal.raise_signal, [signal.SIGINT])  # this process only
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            deadline = time.monotonic() + 3
            while time.monotonic() < deadline:
                fn(x).block_until_ready()
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, previous)
    close(fn(x), np.tanh(f64(x) @ x))
