"""Lowers cuDNN's attention to FlashAttention's formulas, which the compiler fuses.

What they do not cover keeps JAX's rule, and so falls back.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters.mlir import LoweringRuleContext, lower_fun

from millstream.jax_plugin.internals import common_rules, cudnn, register_rule

# A wider head's scores would be stored.
WIDEST_HEAD = 128
# What the mask makes of a score. Its exponential is zero, but a row of them has no NaN.
HIDDEN = -1e30

_product = partial(jnp.einsum, preferred_element_type="float32")


def register_rules() -> None:
    for primitive, formulas in (
        (cudnn._dot_product_attention_fwd_p_wrapper, _forward),
        (cudnn._dot_product_attention_bwd_p_wrapper, _backward),
    ):
        own = lower_fun(formulas, multiple_results=True)
        register_rule(primitive, partial(_lower, own, common_rules[primitive].rule))


def _lower(
    own: Callable[..., Any],
    stock: Callable[..., Any],
    ctx: LoweringRuleContext,
    *inputs: Any,
    **options: Any,
) -> Any:
    given: Any = ctx.avals_in
    query, _, value, _, _, _, offsets, _, pages, *_ = given
    is_covered = (
        max(query.shape[-1], value.shape[-1]) <= WIDEST_HEAD
        and not (offsets.size or pages.size or options["dropout_rate"])
        and options["mask_type"].name != "ALIBI"
        and (not options["sliding_window_length"] or "CAUSAL" in options["mask_type"].name)
    )
    return (own if is_covered else stock)(ctx, *inputs, **options)


@dataclass
class _Attention:
    """Axes are b: batch, t: query, s: key, k: shared head, g: head in its group, h: feature."""

    queries: str
    keys: str
    query: Array
    scores: Array
    # Which of the queries count, unless all do.
    is_asked: Array | None

    def grouped(self, like_query: Array) -> Array:
        return like_query.reshape(*self.query.shape[:-1], -1)


def _attend(inputs: tuple[Array, ...], options: dict[str, Any]) -> _Attention:
    query, key, _, bias, query_lengths, key_lengths = inputs[:6]
    has_heads_first = options["layout"] == cudnn.AttentionLayout.BNTH.value
    queries, keys = ("bkgth", "bksh") if has_heads_first else ("btkgh", "bskh")
    heads = keys.index("k")
    query = query.reshape(*query.shape[:heads], key.shape[heads], -1, *query.shape[heads + 1 :])
    scores = _product(f"{queries},{keys}->bkgts", query, key) * options["scale"]
    if options["variadic_args"][0]:
        groups = scores.shape[1:3] if bias.shape[1] > 1 else (1, 1)
        scores += bias.reshape(len(bias), *groups, *bias.shape[2:]).astype("float32")

    rows, columns = (jax.lax.broadcasted_iota("int32", scores.shape, axis) for axis in (3, 4))
    conditions, is_asked = [], None
    if "CAUSAL" in options["mask_type"].name:
        conditions.append(columns <= rows)
    if window := options["sliding_window_length"]:
        conditions.append(columns > rows - window)
    if "PADDING" in options["mask_type"].name:
        conditions.append(columns < key_lengths.reshape(-1, 1, 1, 1, 1))
        places = jax.lax.broadcasted_iota("int32", (*query.shape[:-1], 1), queries.index("t"))
        is_asked = places < query_lengths.reshape(-1, 1, 1, 1, 1)
        is_asked &= key_lengths.reshape(-1, 1, 1, 1, 1) > 0
    if conditions:
        scores = jnp.where(reduce(jnp.logical_and, conditions), scores, HIDDEN)
    return _Attention(queries, keys, query, scores, is_asked)


def _where(condition: Array | None, values: Array) -> Array:
    return values if condition is None else jnp.where(condition, values, 0)


def _forward(*inputs: Array, **options: Any) -> list[Array]:
    query, _, value = inputs[:3]
    it = _attend(inputs, options)
    peaks = it.scores.max(-1, keepdims=True)
    powers = jnp.exp(it.scores - peaks)
    sums = powers.sum(-1, keepdims=True)
    weights = (powers / sums).astype(value.dtype)
    mixed = _where(it.is_asked, _product(f"bkgts,{it.keys}->{it.queries}", weights, value))
    output = mixed.astype(query.dtype).reshape(*query.shape[:-1], -1)
    logarithms = (peaks + jnp.log(sums)).reshape(len(query), -1, it.scores.shape[3])
    return [output, logarithms] if options["is_training"] else [output]


def _backward(*inputs: Array, **options: Any) -> list[Array]:
    query, key, value, bias = inputs[:4]
    logarithms, output, gradient = inputs[-3:]
    it = _attend(inputs, options)
    queries, keys, rows = it.queries, it.keys, (*it.scores.shape[:-1], 1)
    gradient = _where(it.is_asked, it.grouped(gradient))
    weights = jnp.exp(it.scores - logarithms.reshape(rows))
    terms = gradient.astype("float32") * it.grouped(output).astype("float32")
    means = jnp.einsum(f"{queries}->bkgt", terms).reshape(rows)
    of_weights = _product(f"{queries},{keys}->bkgts", gradient, value)
    of_scores = weights * (of_weights - means)
    scaled = (of_scores * options["scale"]).astype(query.dtype)
    gradients = [
        _product(f"bkgts,{keys}->{queries}", scaled, key).reshape(query.shape),
        _product(f"bkgts,{queries}->{keys}", scaled, it.query),
        _product(f"bkgts,{queries}->{keys}", weights.astype(value.dtype), gradient),
    ]
    if options["variadic_args"][1]:
        by_head = of_scores.reshape(len(query), -1, *bias.shape[2:])
        shared = tuple(axis for axis in (0, 1) if bias.shape[axis] == 1)
        gradients.append(by_head.sum(shared, keepdims=True))
    return [each.astype(of.dtype) for each, of in zip(gradients, inputs, strict=False)]
