"""Writes a first corpus for each reader, into fuzz/corpus. It needs JAX and millstream."""

import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

CORPUS = Path(__file__).parent / "corpus"
MATRIX = np.ones((4, 4), np.float32)
WINDOW = (1, 2, 2, 1)

FUNCTIONS: dict[str, Callable[[jax.Array], Any]] = {
    "layers": lambda x: jax.nn.softmax(jnp.tanh(x @ x.T) + np.arange(4.0)).argmax(0),
    "windows": jax.grad(
        lambda x: lax.reduce_window(
            lax.conv(x[None, None], x[None, None, :2, :2], (1, 1), "SAME").reshape(1, 4, 4, 1),
            *(-np.inf, lax.max, WINDOW, WINDOW, "VALID"),
        ).sum()
    ),
    "indexing": lambda x: jnp.pad(x.at[x[0].astype(int)].add(1)[jnp.argsort(x[1])], 1)[::-2],
    "control": lambda x: lax.scan(
        lambda c, row: (lax.cond(c[0] > 0, jnp.sin, jnp.cumsum, row), c), x[0], x
    ),
    "composites": lambda x: (jnp.fft.rfft(x), lax.top_k(x, 2), x.view(np.uint8) >> 1),
}


def millstream(*arguments: str | Path) -> bytes:
    return subprocess.check_output([sys.executable, "-m", "millstream", *arguments])


def main() -> None:
    for reader in ("vhlo", "hlo", "text", "gdeflate"):
        (CORPUS / reader).mkdir(parents=True, exist_ok=True)
    for level, (name, function) in enumerate(FUNCTIONS.items()):
        jitted, vhlo, text = jax.jit(function), CORPUS / "vhlo" / name, CORPUS / "text" / name
        vhlo.write_bytes(
            jax.export.export(jitted, platforms=["tpu"])(MATRIX).mlir_module_serialized
        )
        hlo: Any = jitted.trace(MATRIX).lower(lowering_platforms=("tpu",)).compiler_ir("hlo")
        (CORPUS / "hlo" / name).write_bytes(hlo.as_serialized_hlo_module_proto())
        text.write_bytes(millstream("show", vhlo, "--stage", "graph"))
        millstream("gdeflate", "compress", text, CORPUS / "gdeflate" / name, f"--level={3 * level}")


if __name__ == "__main__":
    jax.config.update("jax_traceback_in_locations_limit", 0)
    main()
