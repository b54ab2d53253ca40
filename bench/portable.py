"""Times millstream through Vulkan against XLA on CUDA, on one NVIDIA card and in one process."""

import argparse
import math
import os
import time
from collections.abc import Callable
from statistics import geometric_mean
from typing import Any

os.environ.update(
    MILLSTREAM_DEVICE="wgpu", JAX_PLATFORMS="millstream,cuda", XLA_PYTHON_CLIENT_PREALLOCATE="false"
)

import jax
import jax.numpy as jnp
import numpy as np
from programs import PROGRAMS, normal

SECONDS = 0.1
MEMORY_BOUND: dict[str, tuple[Callable[[Any], Any], int]] = {
    # Each with how many times it moves its input's bytes.
    "scale": (lambda x: 2 * x + 1, 2),
    "gelu": (jax.nn.gelu, 2),
    "transpose": (lambda x: x.T, 2),
    "softmax": (jax.nn.softmax, 2),
    "standardize": (jax.nn.standardize, 2),
    "row sums": (lambda x: x.sum(1), 1),
    "column sums": (lambda x: x.sum(0), 1),
}


def measure(platform: str, function: Any, *inputs: Any) -> tuple[float, np.ndarray]:
    """The seconds that a call takes, and a sample of its result."""
    inputs = jax.device_put(inputs, jax.devices(platform)[0])
    compiled = jax.jit(function)
    result = np.asarray(compiled(*inputs)).ravel()[::1009].astype(np.float32)

    def seconds(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            output = compiled(*inputs)
        output.block_until_ready()
        return (time.perf_counter() - start) / count

    count = math.ceil(SECONDS / seconds(3))
    return min(seconds(count), seconds(count)), result


def both(function: Any, *inputs: Any) -> tuple[float, float]:
    (ours, result), (stock, expected) = (
        measure(platform, function, *inputs) for platform in ("millstream", "cuda")
    )
    np.testing.assert_allclose(result, expected, atol=1e-2 * np.abs(expected).max())
    return ours, stock


def memory() -> None:
    x = np.tile(normal(256, 4096), (64, 1))
    bandwidth = 2 * x.nbytes / measure("cuda", jnp.copy, x)[0]
    print(f"copy on CUDA {bandwidth / 1e9:.0f} GB/s")
    for name, (function, passes) in MEMORY_BOUND.items():
        ours, stock = (passes * x.nbytes / seconds / bandwidth for seconds in both(function, x))
        print(f"{name:12} {ours:4.0%} of that, XLA {stock:.0%}")


def products() -> None:
    matrix = normal(4096, 4096)
    for dtype in (jnp.float32, jnp.float16, jnp.bfloat16):
        x = matrix.astype(dtype)
        times = both(lambda a, b: jnp.dot(a, b, precision="highest"), x, x)
        ours, stock = (2 * len(x) ** 3 / seconds / 1e12 for seconds in times)
        print(f"{x.dtype.name:12} {ours:.1f} TFLOP/s, XLA {stock:.1f}")


def programs() -> None:
    leads = []
    for name, make in PROGRAMS.items():
        ours, stock = both(*make(True))
        leads.append(stock / ours)
        print(f"{name:12} {ours * 1e3:.3f} ms, XLA {stock * 1e3:.3f}: {leads[-1]:.2f}x")
    print(f"mean lead {geometric_mean(leads):.2f}x")


def main() -> None:
    parts = {part.__name__: part for part in (memory, products, programs)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    print(jax.devices("millstream")[0].device_kind)
    for name in [only] if only else parts:
        parts[name]()


if __name__ == "__main__":
    main()
