"""Solvers, samplers, and sparse and sorting work in JAX. Each is as in programs.py."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from programs import Program, normal


def integers(limit: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(limit + len(shape)).integers(0, limit, shape, np.int32)


def poisson(large: bool) -> Program:
    """Conjugate gradients on a five-point stencil."""

    def laplacian(u: Any) -> Any:
        p = jnp.pad(u, 1)
        return 4.01 * u - p[:-2, 1:-1] - p[2:, 1:-1] - p[1:-1, :-2] - p[1:-1, 2:]

    def solve(b: Any) -> Any:
        return jnp.abs(jax.scipy.sparse.linalg.cg(laplacian, b, maxiter=60)[0]).mean()

    side = 3_000 if large else 500
    return solve, normal(side, side)


def fluid(large: bool) -> Program:
    """Lattice Boltzmann flow on a torus."""
    moves = np.array([(x, y) for x in (-1, 0, 1) for y in (-1, 0, 1)])
    weights = np.outer([1, 4, 1], [1, 4, 1]).ravel().astype(np.float32) / 36

    def step(_: int, f: Any) -> Any:
        density = f.sum(0)
        velocity = jnp.einsum("qd,qxy->dxy", moves.astype(np.float32), f) / density
        along = jnp.einsum("qd,dxy->qxy", moves.astype(np.float32), velocity)
        shape = 1 + 3 * along + 4.5 * along**2 - 1.5 * (velocity**2).sum(0)
        f = f + 1.2 * (weights[:, None, None] * density * shape - f)
        return jnp.stack([jnp.roll(f[q], move, (0, 1)) for q, move in enumerate(moves)])

    side = 2_000 if large else 250
    start = weights[:, None, None] * (1 + 0.05 * normal(9, side, side))
    return lambda f: jax.lax.fori_loop(0, 20, step, f).sum(0).std(), start


def hamiltonian(large: bool) -> Program:
    """Chains of Hamiltonian Monte Carlo for a logistic regression."""

    def sample(data: Any, starts: Any) -> Any:
        def energy(w: Any) -> Any:
            return jax.nn.softplus(data @ w).sum() + 0.5 * w @ w

        def leap(_: int, state: Any) -> Any:
            w = state[0] + 0.005 * state[1]
            p = state[1] - 0.01 * jax.grad(energy)(w)
            return w + 0.005 * p, p

        def propose(w: Any, key: Any) -> Any:
            kick, coin = jax.random.split(key)
            p = jax.random.normal(kick, w.shape)
            new, q = jax.lax.fori_loop(0, 8, leap, (w, p))
            gain = energy(w) - energy(new) + 0.5 * (p @ p - q @ q)
            return jnp.where(jnp.log(jax.random.uniform(coin)) < gain, new, w), energy(w)

        keys = jax.random.split(jax.random.key(0), (len(starts), 20))
        return jax.vmap(lambda w, k: jax.lax.scan(propose, w, k)[1])(starts, keys).mean()

    return sample, normal(10_000 if large else 700, 25), normal(1_024 if large else 30, 25)


def options(large: bool) -> Program:
    """An Asian option's price from random paths."""

    def price(volatility: Any) -> Any:
        shocks = jax.random.normal(jax.random.key(0), (500_000 if large else 10_000, 250))
        paths = jnp.exp(jnp.cumsum(volatility * shocks - 0.5 * volatility**2, 1))
        return jnp.maximum(paths.mean(1) - 1, 0).mean()

    return price, np.float32(0.02)


def ising(large: bool) -> Program:
    """Metropolis sweeps over a chequerboard."""

    def run(noise: Any) -> Any:
        colour = jnp.indices(noise.shape).sum(0) % 2

        def sweep(i: Any, spins: Any) -> Any:
            around = sum(jnp.roll(spins, by, axis) for by in (-1, 1) for axis in (0, 1))
            draw = jax.random.uniform(jax.random.fold_in(jax.random.key(0), i), spins.shape)
            flips = (draw < jnp.exp(-0.8 * spins * around)) & (colour == i % 2)
            return jnp.where(flips, -spins, spins)

        spins = jax.lax.fori_loop(0, 30, sweep, jnp.sign(noise))
        return (spins * jnp.roll(spins, 1, 0)).mean()

    side = 4_000 if large else 400
    return run, normal(side, side)


def pagerank(large: bool) -> Program:
    def rank(edges: Any) -> Any:
        source, target = edges
        degree = jnp.zeros(nodes).at[source].add(1.0)

        def spread(_: int, score: Any) -> Any:
            shares = (score / jnp.maximum(degree, 1))[source]
            return 0.15 + 0.85 * jax.ops.segment_sum(shares, target, nodes)

        return jax.lax.fori_loop(0, 10, spread, jnp.ones(nodes)).std()

    nodes = 2_000_000 if large else 50_000
    return rank, integers(nodes, 2, 12 * nodes)


def neighbours(large: bool) -> Program:
    """The distances to each point's nearest few."""

    def search(points: Any) -> Any:
        lengths = (points**2).sum(1)
        distances = lengths[:, None] + lengths[None] - 2 * points @ points.T
        return -jax.lax.top_k(-distances, 10)[0].mean()

    return search, normal(20_000 if large else 2_500, 40)


def ranks(large: bool) -> Program:
    """Rank correlations, a median and a histogram."""

    def summarise(x: Any) -> Any:
        rank = jnp.argsort(jnp.argsort(x, 1), 1).astype(np.float32)
        counts = jnp.histogram(x, 64, (-4, 4))[0]
        return jnp.abs(jnp.corrcoef(rank)).mean() + jnp.median(x, 1).std() + counts.max() / x.size

    return summarise, normal(*((200, 100_000) if large else (20, 10_000)))


def viterbi(large: bool) -> Program:
    """A hidden Markov model's likelihood, and its best path's score."""

    def decode(moves: Any, emissions: Any, symbols: Any) -> Any:
        def step(state: Any, symbol: Any) -> Any:
            total = jax.nn.logsumexp(state[0][:, None] + moves, 0) + emissions[symbol]
            scores = state[1][:, None] + moves
            return (total, scores.max(0) + emissions[symbol]), scores.argmax(0)

        def one(symbols: Any) -> Any:
            (total, best), choices = jax.lax.scan(step, (emissions[0], emissions[0]), symbols)
            path = jax.lax.scan(lambda s, c: (c[s], s), best.argmax(), choices, reverse=True)[1]
            return jax.nn.logsumexp(total) + best.max() + path.mean()

        return jax.vmap(one)(symbols).mean()

    return decode, normal(45, 45), normal(100, 45), integers(100, 2_000 if large else 20, 300)


def sinkhorn(large: bool) -> Program:
    """Optimal transport between two clouds of points, in logarithms."""

    def transport(points: Any) -> Any:
        x, y = jnp.split(points, 2)
        cost = ((x[:, None] - y[None]) ** 2).sum(-1) / 0.5

        def balance(_: int, g: Any) -> Any:
            f = -jax.nn.logsumexp(g[None] - cost, 1)
            return -jax.nn.logsumexp(f[:, None] - cost, 0)

        return jax.lax.fori_loop(0, 15, balance, jnp.zeros(len(y))).std()

    return transport, normal(20_000 if large else 1_800, 3)


def kriging(large: bool) -> Program:
    """The gradient of a Gaussian process's likelihood."""

    def likelihood(scale: Any, x: Any) -> Any:
        kernel = jnp.exp(-((x[:, None] - x[None]) ** 2).sum(-1) * scale) + 0.1 * jnp.eye(len(x))
        factor = jnp.linalg.cholesky(kernel)
        white = jax.scipy.linalg.solve_triangular(factor, jnp.sin(x[:, 0]), lower=True)
        return 0.5 * white @ white + jnp.log(jnp.diag(factor)).sum()

    return jax.grad(likelihood), np.float32(0.4), normal(6_000 if large else 600, 4)


def waves(large: bool) -> Program:
    """Split steps of a nonlinear Schroedinger equation."""

    def evolve(noise: Any) -> Any:
        k = jnp.fft.fftfreq(len(noise))
        drift = jnp.exp(-2j * (k[:, None] ** 2 + k[None] ** 2))

        def step(_: int, psi: Any) -> Any:
            psi = psi * jnp.exp(0.02j * jnp.abs(psi) ** 2)
            return jnp.fft.ifft2(drift * jnp.fft.fft2(psi))

        return jnp.abs(jax.lax.fori_loop(0, 12, step, noise + 0j)).mean()

    side = 2_048 if large else 256
    return evolve, normal(side, side)


def mandelbrot(large: bool) -> Program:
    def escape(c: Any) -> Any:
        def inside(state: Any) -> Any:
            return (jnp.abs(state[0]) < 2) & (state[1] < 60)

        return jax.lax.while_loop(inside, lambda s: (s[0] ** 2 + c, s[1] + 1), (c, 0))[1]

    def draw(points: Any) -> Any:
        return jax.vmap(escape)(points[0] + 1j * points[1]).mean()

    return draw, normal(2, 4_000_000 if large else 100_000)


def kalman(large: bool) -> Program:
    """Many filters with small matrices."""

    def track(readings: Any) -> Any:
        motion, sensor = jnp.eye(4) + 0.1 * jnp.eye(4, k=2), jnp.eye(2, 4)

        def update(state: Any, reading: Any) -> Any:
            mean, cover = motion @ state[0], motion @ state[1] @ motion.T + 0.01 * jnp.eye(4)
            gain = jnp.linalg.solve(sensor @ cover @ sensor.T + jnp.eye(2), sensor @ cover).T
            miss = reading - sensor @ mean
            return (mean + gain @ miss, cover - gain @ sensor @ cover), miss @ miss

        def one(scale: Any, readings: Any) -> Any:
            return jax.lax.scan(update, (jnp.zeros(4), scale * jnp.eye(4)), readings)[1].mean()

        return jax.vmap(one)(1 + readings[:, 0, 0] ** 2, readings).mean()

    return track, normal(20_000 if large else 200, 200, 2)


PROGRAMS = {
    f.__name__: f
    for f in (
        poisson,
        fluid,
        hamiltonian,
        options,
        ising,
        pagerank,
        neighbours,
        ranks,
        viterbi,
        sinkhorn,
        kriging,
        waves,
        mandelbrot,
        kalman,
    )
}
