"""Solves tridiagonal systems with row exchanges, which JAX's portable rule leaves out."""

import jax.numpy as jnp
from jax import Array, lax, numpy_dtype_promotion, numpy_rank_promotion

# Three elements from the diagonal on, and the right-hand sides.
Row = tuple[Array, ...]


# The user's own rules for promotion would otherwise apply here too.
@numpy_rank_promotion("allow")
@numpy_dtype_promotion("standard")
def solve(
    lower: Array, middle: Array, upper: Array, sides: Array, *, perturb_singular: bool
) -> Array:
    if sides.size == 0:
        return sides
    lower, middle, upper = (jnp.moveaxis(band, -1, 0)[..., None] for band in (lower, middle, upper))
    upper, sides = upper.at[-1].set(0), jnp.moveaxis(sides, -2, 0)
    first: Row = middle[0], upper[0], jnp.zeros_like(upper[0]), sides[0]
    others: Row = lower[1:], middle[1:], upper[1:], sides[1:]
    last, rows = lax.scan(_eliminate, first, others)
    pivots, *rest = (
        jnp.concatenate([body, end[None]]) for body, end in zip(rows, last, strict=True)
    )

    if perturb_singular:
        largest = jnp.abs(jnp.concatenate([pivots, *rest[:2]])).max(0)
        least = jnp.finfo(sides.dtype).eps * jnp.where(largest > 0, largest, 1)
        signs = jnp.where(pivots == 0, 1, jnp.sign(pivots))
        pivots = jnp.where(jnp.abs(pivots) < least, signs * least.astype(sides.dtype), pivots)
    nothing = jnp.zeros_like(sides[0])
    _, solution = lax.scan(_substitute, (nothing, nothing), (pivots, *rest), reverse=True)
    return jnp.moveaxis(jnp.where((pivots == 0).any(0), jnp.nan, solution), 0, -2)


def _eliminate(held: Row, below: Row) -> tuple[Row, Row]:
    """What is left of one row once the other, which is finished, has cleared its first element."""
    exchange = jnp.abs(held[0]) < jnp.abs(below[0])
    pivot, other = (
        tuple(jnp.where(exchange, x, y) for x, y in zip(*rows, strict=True))
        for rows in ((below, held), (held, below))
    )
    factor = other[0] / jnp.where(pivot[0] == 0, 1, pivot[0])
    diagonal, beside, side = (other[at] - factor * pivot[at] for at in (1, 2, 3))
    return (diagonal, beside, jnp.zeros_like(beside), side), pivot


def _substitute(later: tuple[Array, Array], row: Row) -> tuple[tuple[Array, Array], Array]:
    unknown = (row[3] - row[1] * later[0] - row[2] * later[1]) / row[0]
    return (unknown, later[0]), unknown
