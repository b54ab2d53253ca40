"""Measures what tuning gains: each program in a process that tunes it, beside one that does not.

The two take turns on the device, so they share its noise. It fails if any result's bits differ.
"""

import argparse
import hashlib
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

Shape = tuple[int, ...]
Program = tuple[Callable[..., Any], list[Shape]]

TURNS = 30
TURN_SECONDS = 0.02


def product(large: bool) -> Program:
    """One product of awkward sizes, with an epilogue."""
    import jax

    m, n, k = (6_000, 1_800, 520) if large else (600, 450, 520)
    return lambda x, w, b: jax.nn.relu(x @ w + b), [(m, k), (k, n), (n,)]


def thin(large: bool) -> Program:
    """A few rows through several layers, as in serving."""
    import jax.numpy as jnp

    rows, width = (192, 1_024) if large else (24, 512)

    def layers(x: Any, *weights: Any) -> Any:
        for w in weights:
            x = jnp.tanh(x @ w)
        return x

    return layers, [(rows, width), *[(width, width)] * 6]


def batched(large: bool) -> Program:
    """Many small products."""
    import jax.numpy as jnp

    shape = (768, 200, 48) if large else (48, 100, 48)
    return lambda q, k: jnp.einsum("bqd,bkd->bqk", q, k), [shape] * 2


def convolve(x: Any, w: Any, stride: int = 1) -> Any:
    import jax

    axes = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(x, w, (stride,) * 2, "SAME", dimension_numbers=axes)


def convolution(large: bool) -> Program:
    """One 3x3 layer."""
    return convolve, [(64 if large else 4, 28, 28, 96), (3, 3, 96, 96)]


def gradients(forward: Callable[..., Any], shapes: list[Shape]) -> Program:
    """Those of the summed squares of `forward`, for all its arguments but the first."""
    import jax

    def loss(*arguments: Any) -> Any:
        return (forward(*arguments).astype("float32") ** 2).sum()

    return jax.grad(loss, tuple(range(1, len(shapes)))), shapes


def mlp(large: bool) -> Program:
    """The gradients of a transformer's feed-forward block."""
    import jax

    rows, width = (8_192, 384) if large else (512, 192)
    shapes: list[Shape] = [(rows, width), (width, 4 * width), (4 * width, width)]
    return gradients(lambda x, up, down: x + jax.nn.gelu(x @ up) @ down, shapes)


def convnet(large: bool) -> Program:
    """The gradients of two convolutions."""
    import jax

    shapes: list[Shape] = [(128 if large else 8, 32, 32, 32), (3, 3, 32, 64), (3, 3, 64, 64)]
    return gradients(lambda x, a, b: convolve(jax.nn.relu(convolve(x, a, 2)), b), shapes)


PROGRAMS = {it.__name__: it for it in (product, thin, batched, convolution, mlp, convnet)}


class Runner:
    """One program, compiled in this process."""

    def __init__(self, name: str, large: bool, dtype: str) -> None:
        import jax

        function, shapes = PROGRAMS[name](large)
        random = np.random.default_rng(0)
        arrays = [random.random(shape, np.float32) / 8 - 1 / 16 for shape in shapes]
        self.arguments = jax.device_put([it.astype(jax.numpy.dtype(dtype)) for it in arrays])
        self.function = jax.jit(function)
        self.calls = 1
        self.time()
        for _ in range(2):
            self.calls = max(1, round(TURN_SECONDS / self.time()))

    def time(self) -> float:
        """Seconds for each call."""
        import jax

        start = time.perf_counter()
        for _ in range(self.calls):
            results = self.function(*self.arguments)
        jax.block_until_ready(results)
        return (time.perf_counter() - start) / self.calls

    def tune(self, patience: float) -> tuple[float, str]:
        """Runs until the tuner has done. Returns how long that took, and how it ended."""
        import millstream

        before, start = millstream.stats(), time.perf_counter()
        while millstream.stats()["tuning"] and time.perf_counter() - start < patience:
            self.time()
        seconds, after = time.perf_counter() - start, millstream.stats()
        if after["tuning"]:
            return seconds, "out of time"
        if after["tuned"] > before["tuned"]:
            return seconds, "tuned"
        return seconds, "kept as it was" if before["tuning"] else "nothing to tune"

    def digest(self) -> str:
        import jax

        results = jax.tree.leaves(self.function(*self.arguments))
        return hashlib.sha256(b"".join(np.asarray(it).tobytes() for it in results)).hexdigest()


def serve(pipe: Connection, tuning: str) -> None:
    """Calls the methods of one `Runner` after another, as the pipe asks."""
    os.environ.update(MILLSTREAM_TUNING=tuning, MILLSTREAM_CACHE="off")
    import jax

    runner = None
    while request := pipe.recv():
        method, *arguments = request
        if method == "start":
            runner = None
            jax.clear_caches()
            runner = Runner(*arguments)
            pipe.send(None)
        else:
            pipe.send(getattr(runner, method)(*arguments))


def ask(pipe: Connection, *request: Any) -> Any:
    pipe.send(request)
    return pipe.recv()


def measure(name: str, plain: Connection, tuned: Connection, options: Any) -> tuple[float, bool]:
    """Prints a line. Returns the gain, and whether the bits are the same."""
    dtype = options.dtype or ("float16" if options.large else "float32")
    for pipe in plain, tuned:
        ask(pipe, "start", name, options.large, dtype)
    seconds, outcome = ask(tuned, "tune", options.patience)
    turns = []
    for turn in range(TURNS):
        order = (plain, tuned) if turn % 2 else (tuned, plain)
        times = {pipe: ask(pipe, "time") for pipe in order}
        turns.append((times[plain], times[tuned]))
    gain = statistics.median(old / new for old, new in turns)
    old, new = (1e3 * statistics.median(side) for side in zip(*turns, strict=True))
    is_same = ask(plain, "digest") == ask(tuned, "digest")
    bits = "same" if is_same else "DIFFER"
    print(
        f"{name:12}{old:11.4f}{new:10.4f}{gain:7.3f}{seconds:10.1f}  {bits:8}{outcome}", flush=True
    )
    return gain, is_same


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(PROGRAMS), help=" ".join(PROGRAMS))
    parser.add_argument("--large", action="store_true", help="sizes for a GPU")
    parser.add_argument("--dtype", help="by default float32, or with --large float16")
    parser.add_argument("--patience", type=float, default=10, help="seconds to tune a program for")
    options = parser.parse_args()

    context, pipes, workers = multiprocessing.get_context("spawn"), [], []
    for tuning in "off", "eager":
        ours, theirs = context.Pipe()
        workers.append(context.Process(target=serve, args=(theirs, tuning), daemon=True))
        workers[-1].start()
        theirs.close()
        pipes.append(ours)
    print(f"{'':12}{'untuned ms':>11}{'tuned ms':>10}{'gain':>7}{'s to tune':>10}  bits")
    rows = [measure(name, pipes[0], pipes[1], options) for name in options.names]
    print(f"{'mean':33}{statistics.geometric_mean(gain for gain, _ in rows):7.3f}")
    for pipe, worker in zip(pipes, workers, strict=True):
        pipe.send(())
        worker.join()
    return int(not all(is_same for _, is_same in rows) or any(it.exitcode for it in workers))


if __name__ == "__main__":
    sys.exit(main())
