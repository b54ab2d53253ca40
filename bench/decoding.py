"""Text generation with examples/gpt2.py, on random weights of GPT-2's sizes."""

import sys
from pathlib import Path
from typing import Any

import numpy as np
from programs import Program

sys.path.append(str(Path(__file__).parents[1] / "examples"))


def gpt2(large: bool) -> Program:
    """32 tokens after a prompt of 16."""
    from gpt2 import generate

    layers, width = (24, 1_024) if large else (12, 768)
    random = np.random.default_rng(0)
    shapes = {"wte": (50_257, width), "wpe": (1_024, width), "ln_f": (width,)}
    for layer in range(layers):
        shapes |= {f"h.{layer}.ln_{n}": (width,) for n in (1, 2)}
        sides = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4)}
        for name, (rows, columns) in (sides | {"mlp.c_proj": (4, 1)}).items():
            shapes[f"h.{layer}.{name}"] = (rows * width, columns * width)
    weights = {}
    for name, shape in shapes.items():
        weights[f"{name}.weight"] = 0.02 * random.standard_normal(shape, np.float32) + (
            len(shape) == 1
        )
        weights[f"{name}.bias"] = np.zeros(shape[-1], np.float32)

    def decode(prompt: Any, weights: Any) -> Any:
        return generate(weights, prompt, layers, width // 64, 32).mean()

    return decode, np.arange(16, dtype=np.int32), weights


PROGRAMS = {"gpt2": gpt2}
