"""Checks that memory stays flat over many steps and many different programs. Linux only."""

import argparse
import os
import sys
from collections.abc import Callable
from pathlib import Path

import jax
import millstream
import numpy as np
import tensorflow as tf

MIB = 1 << 20
# JAX and the C allocator keep a little more as they go, and the kernel cache fills to its limit.
ALLOWED_GROWTH = {"host": 32 * MIB, "pooled": MIB, "used": 4096}
STAGES = [jax.lax.abs, jax.lax.floor, jax.lax.square, jax.lax.sqrt]


def held_bytes() -> dict[str, int]:
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    stats = millstream.stats()
    host = pages * os.sysconf("SC_PAGE_SIZE")
    return {"host": host, "pooled": stats["bytes_pooled"], "used": stats["bytes_in_use"]}


def is_flat(name: str, count: int, work: Callable[[int], object]) -> bool:
    """Compares the memory after a fifth of the work with that after all of it."""
    marks = []
    for number in range(count):
        work(number)
        if number + 1 in (count // 5, count):
            marks.append(held_bytes())
    early, late = marks
    for kind in early:
        print(f"{count} {name}: {kind} memory {early[kind]:,} bytes, then {late[kind]:,}")
    return all(late[kind] - early[kind] <= ALLOWED_GROWTH[kind] for kind in early)


def new_program(number: int) -> None:
    """The number's digits choose the ops, so that no two programs share a kernel."""

    def function(x: jax.Array) -> jax.Array:
        y = x
        for digit in np.base_repr(number, len(STAGES)):
            y = jax.lax.sub(STAGES[int(digit)](y), x)
        return y

    jax.jit(function)(np.ones(64, np.float32)).block_until_ready()


def tensorflow_step() -> Callable[[int], object]:
    weights, batch = tf.Variable(tf.eye(64)), tf.ones((16, 64))
    update = tf.function(
        lambda x: weights.assign_sub(0.01 * tf.transpose(x) @ tf.tanh(x @ weights))
    )
    return lambda _: tf.reduce_sum(update(batch)).numpy()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--programs", type=int, default=5000)
    arguments = parser.parse_args()

    update = jax.jit(lambda w, x: (w - 0.01 * x.T @ jax.nn.tanh(x @ w), w.sum()), donate_argnums=0)
    weights, batch = jax.numpy.eye(64), np.ones((16, 64), np.float32)

    def step(_: int) -> None:
        nonlocal weights
        weights, _total = jax.block_until_ready(update(weights, batch))

    checks = [
        is_flat("steps of JAX", arguments.steps, step),
        is_flat("steps of TensorFlow", arguments.steps, tensorflow_step()),
        is_flat("programs", arguments.programs, new_program),
    ]
    return 0 if all(checks) else 1


if __name__ == "__main__":
    sys.exit(main())
