"""Times each family of JAX ops, small and large, on millstream and on the stock device.

Exits 1 if a result differs, or a lead is below `--worst`.
"""

import argparse
import sys
import time
from collections.abc import Callable
from fnmatch import fnmatch
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# A function, then its inputs.
Case = tuple[Any, ...]
SIDES = {"small": 32, "large": 1024}
RANDOM = np.random.default_rng(0)


def normal(*shape: int) -> np.ndarray:
    return RANDOM.standard_normal(shape, np.float32)


def indices(limit: int, *shape: int) -> np.ndarray:
    return RANDOM.integers(0, limit, shape, np.int32)


def definite(*shape: int) -> np.ndarray:
    root = normal(*shape, shape[-1])
    return root @ root.swapaxes(-1, -2) / shape[-1] + np.eye(shape[-1], dtype=np.float32)


def convolve(x: Any, w: Any, **options: Any) -> Any:
    numbers = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=numbers, **options)


def max_pool(x: Any) -> Any:
    return lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")


def counted_loop(x: Any) -> Any:
    return lax.fori_loop(0, 5000, lambda i, state: (state * 5 + i) % 1009, x)


def recurrence(w: Any, xs: Any) -> Any:
    return lax.scan(lambda h, x: (jnp.tanh(w @ h / len(w) + x), h), xs[0], xs)[1]


def draw(sample: Callable[..., Any], n: int, impl: str = "threefry2x32") -> Case:
    return lambda seed: sample(jax.random.key(seed, impl=impl), (n, n)), np.int32(0)


def images(n: int) -> np.ndarray:
    return normal(4, n // 16 + 4, n // 16 + 4, 32)


FAMILIES: dict[str, Callable[[int], Case]] = {
    "arithmetic": lambda n: (lambda a, b: a * b + a / (b * b + 1), normal(n, n), normal(n, n)),
    "exp-log": lambda n: (lambda a: jnp.log1p(jnp.exp(a)) + jnp.tanh(a), normal(n, n)),
    "trigonometry": lambda n: (lambda a: jnp.sin(a) * jnp.cos(3 * a), normal(n, n)),
    "special": lambda n: (lambda a: lax.lgamma(jnp.abs(a) + 1) + lax.erf(a), normal(n, n)),
    "integers": lambda n: (lambda a: (a * 31 >> 3) % 7 + a // 5, indices(1 << 20, n, n)),
    "complex": lambda n: (lambda z: jnp.exp(z) / (z + 9), normal(n, n) + 1j * normal(n, n)),
    "bfloat16": lambda n: (lambda a: a * a + a, normal(n, n).astype(jnp.bfloat16)),
    "transpose": lambda n: (jnp.transpose, normal(n, n)),
    "concatenate": lambda n: (lambda a: jnp.pad(jnp.hstack([a, a[::-1]]), 1), normal(n, n)),
    "sum-rows": lambda n: (partial(jnp.sum, axis=1), normal(n, n)),
    "sum-columns": lambda n: (partial(jnp.sum, axis=0), normal(n, n)),
    "sum-all": lambda n: (jnp.sum, normal(n, n)),
    "argmax": lambda n: (partial(jnp.argmax, axis=1), normal(n, n)),
    "softmax": lambda n: (jax.nn.softmax, normal(n, n)),
    "cumsum-rows": lambda n: (partial(jnp.cumsum, axis=1), normal(n, n)),
    "cumsum-long": lambda n: (jnp.cumsum, indices(9, n * n)),
    "gather-rows": lambda n: (lambda a, i: a[i], normal(n, n), indices(n, n)),
    "gather-elements": lambda n: (lambda a, i: a[i], normal(n * n), indices(n * n, n * n)),
    "scatter-rows": lambda n: (lambda a, i: a.at[i].add(a), normal(n, n), indices(n, n)),
    "histogram": lambda n: (partial(jnp.bincount, length=n), indices(n, n * n)),
    "sort": lambda n: (jnp.sort, normal(n * n // 4)),
    "argsort-rows": lambda n: (jnp.argsort, normal(n // 4, n)),
    "top-k": lambda n: (partial(lax.top_k, k=8), normal(n, n)),
    "searchsorted": lambda n: (jnp.searchsorted, np.sort(normal(n * 8)), normal(n * 32)),
    "random-normal": lambda n: draw(jax.random.normal, n),
    "random-philox": lambda n: draw(jax.random.uniform, n, "rbg"),
    "fft": lambda n: (jnp.fft.fft, normal(n, n) + 1j * normal(n, n)),
    "rfft-odd": lambda n: (jnp.fft.rfft, normal(n, n - 3)),
    "matmul": lambda n: (jnp.matmul, normal(n, n), normal(n, n)),
    "matmul-batched": lambda n: (jnp.matmul, normal(n, 16, 16), normal(n, 16, 16)),
    "matrix-vector": lambda n: (jnp.matmul, normal(2 * n, n), normal(n)),
    "convolution": lambda n: (convolve, images(n), normal(3, 3, 32, 64)),
    "depthwise": lambda n: (
        partial(convolve, feature_group_count=32),
        images(n),
        normal(3, 3, 1, 32),
    ),
    "pooling-gradient": lambda n: (jax.grad(lambda x: (max_pool(x) ** 2).sum()), images(n)),
    "cholesky": lambda n: (jnp.linalg.cholesky, definite(n // 2)),
    "solve": lambda n: (jnp.linalg.solve, definite(n // 2), normal(n // 2, 8)),
    "inverse-batched": lambda n: (jnp.linalg.inv, definite(4 * n, 4)),
    "qr": lambda n: (lambda a: [abs(x) for x in jnp.linalg.qr(a)], definite(n // 4)),
    "eigvalsh": lambda n: (jnp.linalg.eigvalsh, definite(n // 4)),
    "eigh": lambda n: (lambda a: (e := jnp.linalg.eigh(a))[1] * e[0] @ e[1].T, definite(n // 4)),
    "svd": lambda n: (lambda a: jnp.linalg.svd(a)[1], definite(n // 4)),
    "counted-loop": lambda n: (counted_loop, indices(9, n)),
    "recurrence": lambda n: (recurrence, normal(n // 4, n // 4), normal(200, n // 4)),
}


def run(case: Case, device: Any) -> tuple[Any, float]:
    """The result, and the seconds that a call takes in the best of five batches."""
    function, inputs = jax.jit(case[0]), jax.device_put(case[1:], device)

    def seconds_per_call(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            jax.block_until_ready(function(*inputs))
        return (time.perf_counter() - start) / count

    result = jax.device_get(function(*inputs))
    count = 1 + int(0.01 / seconds_per_call(1))
    return result, min(seconds_per_call(count) for _ in range(5))


def agree(ours: Any, stock: Any) -> bool:
    pairs = zip(jax.tree.leaves(ours), jax.tree.leaves(stock), strict=True)
    wide = [(a.astype(np.complex128), b.astype(np.complex128), b.itemsize) for a, b in pairs]
    return all(
        abs(a - b).max() <= (0.02 if size == 2 else 2e-3) * abs(b).max() for a, b, size in wide
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="globs of families")
    parser.add_argument("--stock", default="cpu", help="the JAX platform to compare with")
    parser.add_argument("--worst", type=float, default=0, help="the least lead on any one")
    args = parser.parse_args()

    names = [name for name in FAMILIES if any(fnmatch(name, glob) for glob in args.patterns)]
    if not names:
        parser.error(f"the families are {', '.join(FAMILIES)}")
    failed = False
    for name in names:
        print(f"{name:18}", end="")
        for size, side in SIDES.items():
            case = FAMILIES[name](side)
            ours, our_time = run(case, jax.devices("millstream")[0])
            stock, stock_time = run(case, jax.devices(args.stock)[0])
            lead, right = stock_time / our_time, agree(ours, stock)
            failed |= lead < args.worst or not right
            times = f"{our_time * 1e6:8.1f} us, stock {stock_time * 1e6:8.1f}"
            print(f" | {size} {lead:5.2f}x {times}{'' if right else ' DIFFERS'}", end="")
        print(flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
