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

PLATFORMS = ("millstream", "cuda")
SECONDS = 0.03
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


@jax.jit
def sample(result: Any) -> Any:
    return result.ravel()[::1009].astype(jnp.float32)


def measure(function: Any, *inputs: Any) -> tuple[float, np.ndarray]:
    """The seconds that a call takes, and a sample of its result."""
    compiled = jax.jit(function)
    result = np.asarray(sample(compiled(*inputs)))

    def seconds(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            output = compiled(*inputs)
        output.block_until_ready()
        return (time.perf_counter() - start) / count

    seconds(8)  # Fills the pool of memory.
    count = math.ceil(SECONDS / seconds(3))
    return min(seconds(count), seconds(count)), result


def compare(measured: list[tuple[float, np.ndarray]]) -> tuple[float, float]:
    (ours, result), (stock, expected) = measured
    np.testing.assert_allclose(result, expected, atol=1e-2 * np.abs(expected).max())
    return ours, stock


def both(function: Any, *inputs: Any) -> tuple[float, float]:
    devices = [jax.devices(platform)[0] for platform in PLATFORMS]
    return compare([measure(function, *jax.device_put(inputs, device)) for device in devices])


def memory() -> None:
    def tiled(platform: str) -> Any:
        return jnp.tile(jax.device_put(normal(256, 4096), jax.devices(platform)[0]), (256, 1))

    x = {platform: tiled(platform) for platform in PLATFORMS}
    size = x["cuda"].nbytes
    bandwidth = 2 * size / measure(jnp.copy, x["cuda"])[0]
    print(f"copy on CUDA {bandwidth / 1e9:.0f} GB/s")
    for name, (function, passes) in MEMORY_BOUND.items():
        times = compare([measure(function, x[platform]) for platform in PLATFORMS])
        ours, stock = (passes * size / seconds / bandwidth for seconds in times)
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
