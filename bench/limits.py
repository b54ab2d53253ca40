"""Checks tensors of over 2^31 elements, and graphs of a million ops. It needs 4 GB of memory."""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

ROWS, COLUMNS = 40_009, 53_699
COUNT = ROWS * COLUMNS
PLACES = np.array([0, 12_345, 2**31 - 1, 2**31, 2**31 + 1, COUNT - COLUMNS, COUNT - 1])
ROW, COLUMN = np.divmod(PLACES, COLUMNS)
Checks = Iterator[tuple[str, Any, Any]]


def tensor_checks() -> Checks:
    """Each is a name, what the device gives, and what NumPy works out without the large tensor."""
    rng = np.random.default_rng(0)
    down, across = (rng.integers(0, 100, size, np.uint8) for size in (ROWS, COLUMNS))
    picked = jax.jit(lambda x, places: x.ravel()[places])
    writers: dict[str, tuple[Callable[..., jax.Array], Any]] = {
        "iota": (lambda a, b: (lax.iota(np.int64, COUNT) >> 24).astype(np.uint8), PLACES >> 24),
        "pad": (
            lambda a, b: jnp.pad(b, (COUNT - COLUMNS, 0)),
            np.where(ROW == ROWS - 1, across[COLUMN], 0),
        ),
        "broadcast": (lambda a, b: a[:, None] + b, down[ROW] + across[COLUMN]),
    }
    for name, (writer, wanted) in writers.items():
        x: Any = None
        x = jax.jit(writer)(down, across)
        yield name, picked(x, PLACES), wanted

    def of(function: Callable[..., Any], *arguments: Any) -> Any:
        return jax.jit(function)(x, *arguments)

    rows = down.astype(np.int64) * COLUMNS + across.sum()
    yield "sum", of(lambda x: x.sum(dtype=np.int64)), rows.sum()
    yield "row sums", of(lambda x: x.sum(1, np.int32)), rows
    yield "column maxima", of(lambda x: x.max(0)), across + down.max()
    yield "slice", of(lambda x: x[-3:, ::1000]), down[-3:, None] + across[::1000]
    yield "reverse", of(lambda x: x[::-1, 7]), down[::-1] + across[7]
    yield "transpose", of(lambda x: x.T[-40:]), down + across[-40:, None]
    yield "dynamic slice", of(lambda x, at: x[at], np.int32(ROWS - 1)), down[-1] + across
    yield "gather", of(lambda x, at: x[at], ROW.astype(np.int32)), down[ROW, None] + across
    weights = np.ones((COLUMNS, 2), np.float32) * (np.arange(COLUMNS) < 1000)[:, None]
    first = down * 1000.0 + across[:1000].sum()
    yield "dot", of(lambda x, w: jnp.dot(x, w, precision="highest")[:, 1], weights), first
    pooled = of(lambda x: lax.reduce_window(x, np.uint8(0), lax.max, (1, 3), (8, 64), "VALID"))
    yield "window", pooled[-1, :9], down[-1] + across[: 9 * 64].reshape(9, 64)[:, :3].max(1)

    wanted = down[ROW] + across[COLUMN] + 1
    x = jax.jit(lambda x: x + 1, donate_argnums=0)(x)
    yield "in place", picked(x, PLACES), wanted
    where = ROW.astype(np.int32), COLUMN.astype(np.int32)
    x = jax.jit(lambda x, i, j: x.at[i, j].add(2), donate_argnums=0)(x, *where)
    yield "scatter", picked(x, PLACES), wanted + 2
    update = jax.jit(
        lambda x, at: lax.dynamic_update_index_in_dim(x, x[0] * 0 + 255, at, 0), donate_argnums=0
    )
    x = update(x, np.int32(ROWS - 1))
    yield "update", picked(x, PLACES), np.where(ROW == ROWS - 1, 255, wanted + 2)
    yield "argmax", of(lambda x: x.argmax()), COUNT - COLUMNS


def graph_text(chains: int, depth: int) -> str:
    """Independent chains of integer ops that do not simplify."""
    lines = ['mill 1 program "large" {']
    ops = ("multiply", "add", "xor")
    for chain in range(chains):
        x = f"%{chain}_0"
        lines.append(f"{x} = parameter i32[4]")
        lines += (f"%{chain}_{at + 1} = {ops[at % 3]}(%{chain}_{at}, {x})" for at in range(depth))
    results = ", ".join(f"%{chain}_{depth}" for chain in range(chains))
    return "\n".join([*lines, f"return({results}) }}"])


def graph_checks(ops: int) -> Checks:
    for chains, depth in ((1, ops // 10), (ops // 1000, 1000)):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "large.mill")
            path.write_text(graph_text(chains, depth))
            command = [sys.executable, "-m", "millstream", "run", str(path), "--check"]
            code = subprocess.run(command, stdout=subprocess.DEVNULL, check=False).returncode
        yield f"{chains} chains of {depth} ops", code, 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["tensors", "graphs"])
    parser.add_argument("--ops", type=int, default=1_000_000)
    arguments = parser.parse_args()

    jax.config.update("jax_enable_x64", True)
    failures, start = 0, time.perf_counter()
    for kind, checks in (("tensors", tensor_checks()), ("graphs", graph_checks(arguments.ops))):
        for name, got, wanted in checks if arguments.only in (None, kind) else ():
            is_right = np.array_equal(got, wanted)
            failures += not is_right
            seconds, start = time.perf_counter() - start, time.perf_counter()
            print(f"{name}: {'right' if is_right else 'WRONG'}, in {seconds:.1f} s", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
