"""Checks that memory stays flat over many steps and many different programs. Linux only."""

import argparse
import os
import sys
from collections.abc import Callable
from pathlib import Path

import jax
import millstream
import numpy as np

MIB = 1 << 20
# JAX and the C allocator keep a little more as they go, and the kernel cache fills to its limit.
ALLOWED_GROWTH = 32 * MIB
STAGES = [jax.lax.abs, jax.lax.floor, jax.lax.square, jax.lax.sqrt]


def held_bytes() -> tuple[int, int]:
    """The process's resident memory, and the device's."""
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    stats = millstream.stats()
    return pages * os.sysconf("SC_PAGE_SIZE"), stats["bytes_in_use"] + stats["bytes_pooled"]


def is_flat(name: str, count: int, work: Callable[[int], object]) -> bool:
    """Compares the memory after a fifth of the work with that after all of it."""
    marks = []
    for number in range(count):
        work(number)
        if number + 1 in (count // 5, count):
            marks.append(held_bytes())
    for where, early, late in zip(("host", "device"), *marks, strict=True):
        print(f"{count} {name}: {where} memory {early / MIB:.1f} MiB, then {late / MIB:.1f} MiB")
    return all(late - early < ALLOWED_GROWTH for early, late in zip(*marks, strict=True))


def new_program(number: int) -> None:
    """The number's digits choose the ops, so that no two programs share a kernel."""

    def function(x: jax.Array) -> jax.Array:
        y = x
        for digit in np.base_repr(number, len(STAGES)):
            y = jax.lax.sub(STAGES[int(digit)](y), x)
        return y

    jax.jit(function)(np.ones(64, np.float32)).block_until_ready()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--programs", type=int, default=5000)
    arguments = parser.parse_args()

    update = jax.jit(lambda w, x: (w - 0.01 * x.T @ jax.nn.tanh(x @ w), w.sum()), donate_argnums=0)
    weights, batch = jax.numpy.eye(64), np.ones((16, 64), np.float32)

    def step(_: int) -> None:
        nonlocal weights
        weights, _total = update(weights, batch)

    steps = is_flat("steps", arguments.steps, step)
    return 0 if is_flat("programs", arguments.programs, new_program) and steps else 1


if __name__ == "__main__":
    sys.exit(main())
