"""Seeded draws of shapes, types and data for the sweep. Arrays are made when they are needed."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import jax.numpy as jnp
import numpy as np

Shape = tuple[int, ...]

FLOATS = ["float32"] * 5 + ["bfloat16", "float16", "float64"]
WIDE_FLOATS = ["float32"] * 3 + ["float64"]
INEXACT = [*WIDE_FLOATS, "complex64"]
INTEGERS = ["int32"] * 3 + ["uint32", "int8", "uint8", "int16", "int64"]
REALS = FLOATS * 2 + INTEGERS
NUMBERS = [*REALS, "complex64", "complex64"]
PATTERNS = ["random"] * 4 + ["sorted", "constant", "skewed"]


@cache
def normals(bits: int, ordered: bool) -> np.ndarray:
    if ordered:
        return np.sort(normals(bits, False))
    return np.random.default_rng(bits).standard_normal(1 << bits, np.float32)


def numbers(shape: Shape, pattern: str, seed: int) -> np.ndarray:
    """Cut from a shared pool, since drawing them afresh would take longer than the timing."""
    count = math.prod(shape)
    if pattern == "constant":
        return np.full(shape, 0.5, np.float32)
    pool = normals(count.bit_length(), pattern == "sorted")
    start = seed % (len(pool) - count + 1)
    values = pool[start : start + count].reshape(shape)
    return values * values * values / 4 if pattern == "skewed" else values


@dataclass(frozen=True)
class Input:
    shape: Shape
    dtype: str
    pattern: str
    # Takes the shape, which may have gained a batch axis in front.
    values: Callable[[Shape], np.ndarray]

    def array(self) -> np.ndarray:
        return np.asarray(self.values(self.shape), jnp.dtype(self.dtype), order="C")

    def __str__(self) -> str:
        pattern = "" if self.pattern == "random" else f" {self.pattern}"
        return f"{self.dtype}[{','.join(map(str, self.shape))}]{pattern}"


def next_prime(number: int) -> int:
    while any(number % factor == 0 for factor in range(2, math.isqrt(number) + 1)):
        number += 1
    return number


class Draw:
    """The choices for one call, whose largest input has about `elements` elements."""

    def __init__(self, chance: random.Random, elements: int) -> None:
        self.chance, self.elements = chance, elements
        self.notes: list[str] = []

    def pick(self, choices: Sequence[Any]) -> Any:
        return self.chance.choice(choices)

    def option(self, name: str, choices: Sequence[Any]) -> Any:
        """A choice that the report shows."""
        choice = self.pick(choices)
        self.notes.append(f"{name}={choice}")
        return choice

    def size(self, about: float) -> int:
        """A power of two, a round number, a prime or any number."""
        size = max(round(about), 2)
        power, step = 1 << round(math.log2(size)), 10 ** (len(str(size)) - 1)
        return self.pick([power, power, size // step * step, next_prime(size), size])

    def shape(self, rank: int | None = None, share: float = 1) -> Shape:
        """Even, tall, wide, or with one short axis."""
        rank = rank or self.pick([1, 2, 2, 2, 3])
        weights = [self.pick([0.15, 0.5, 1, 1]) for _ in range(rank)]
        elements = max(self.elements * share, 2)
        return tuple(self.size(elements ** (weight / sum(weights))) for weight in weights)

    def axis(self, shape: Shape) -> int:
        return self.option("axis", range(len(shape)))

    def array(self, shape: Shape, dtype: str, pattern: str | None = None) -> Input:
        chosen, seed = pattern or self.pick(PATTERNS), self.chance.getrandbits(32)

        def values(shape: Shape) -> np.ndarray:
            real = numbers(shape, chosen, seed)
            if dtype == "bool":
                return real > 0.4
            if "int" in dtype:
                return (real * (40 if "8" in dtype else 1000)).astype(np.int32).astype(dtype)
            return real + 1j * numbers(shape, chosen, seed // 2) if "complex" in dtype else real

        return Input(shape, dtype, chosen, values)

    def any_array(self, dtypes: Sequence[str], rank: int | None = None) -> Input:
        return self.array(self.shape(rank), self.pick(dtypes))

    def derived(self, source: Input, change: Callable[[np.ndarray], np.ndarray]) -> Input:
        def values(shape: Shape) -> np.ndarray:
            return change(source.values(shape))

        return Input(source.shape, source.dtype, source.pattern, values)

    def fractions(self, shape: Shape, dtype: str) -> Input:
        """Between 0 and 1, where nearly every function is defined."""
        return self.derived(self.array(shape, dtype), lambda x: 0.5 + 0.45 * x / (1 + abs(x)))

    def indices(self, shape: Shape, limit: int, pattern: str | None = None) -> Input:
        chosen, seed = pattern or self.pick(PATTERNS), self.chance.getrandbits(32)

        def values(shape: Shape) -> np.ndarray:
            if chosen == "constant":
                return np.full(shape, limit // 2)
            even = np.random.default_rng(seed).random(shape, np.float32)
            places = ((even**8 if chosen == "skewed" else even) * limit).astype(np.int32) % limit
            return np.sort(places) if chosen == "sorted" else places

        return Input(shape, "int32", chosen, values)

    def matrices(self, dtypes: Sequence[str], most: int = 4096) -> Input:
        """Hermitian, and far from singular. There may be a batch of them."""
        batch = self.pick([(), (), (), self.shape(1, 1 / self.pick([16, 256, 4096]))])
        side = self.size(min(math.sqrt(self.elements / 4 / math.prod(batch)), most))
        diagonal = np.diag(np.linspace(2, 4, side, dtype=np.float32))

        def definite(x: np.ndarray) -> np.ndarray:
            return (x + x.conj().swapaxes(-1, -2)) / (4 * side**0.5) + diagonal

        return self.derived(self.array((*batch, side, side), self.pick(dtypes), "random"), definite)
