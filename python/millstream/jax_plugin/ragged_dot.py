"""Keeps whole the ragged products that JAX would compute with every group's weights."""

from typing import Any

import jax
from jax.interpreters.mlir import LoweringRuleContext, dtype_to_ir_type
from jax.lax import Precision
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from millstream.jax_plugin.internals import common_rules, ragged_dot_general_p, register_rule

# With fewer, the tiles' padding would cost as much as they save.
LEAST_GROUPS = 3


def register_rules() -> None:
    register_rule(ragged_dot_general_p, _lower)


def _lower(ctx: LoweringRuleContext, *inputs: ir.Value, **options: Any) -> Any:
    operands: Any = ctx.avals_in
    result: Any = ctx.avals_out[0]
    precisions = options["precision"] or (Precision.DEFAULT,)
    orders = _canonical_orders(operands, options["ragged_dot_dimension_numbers"])
    is_covered = (
        orders
        and isinstance(precisions, tuple)
        and options["group_offset"] is None
        and getattr(ctx.module_context.axis_context, "num_devices", 1) == 1
        and all(isinstance(size, int) and size > 0 for it in operands for size in it.shape)
        and all(
            jax.dtypes.issubdtype(it.dtype, jax.numpy.floating) for it in [*operands[:2], result]
        )
        and operands[2].size >= LEAST_GROUPS
    )
    if not is_covered:
        return common_rules[ragged_dot_general_p].rule(ctx, *inputs, **options)
    lhs, rhs = map(stablehlo.transpose, inputs[:2], map(ir.DenseI64ArrayAttr.get, orders))
    config = "" if all(it == Precision.DEFAULT for it in precisions) else "highest"
    return stablehlo.CustomCallOp(
        [ir.RankedTensorType.get(result.shape, dtype_to_ir_type(result.dtype))],
        [lhs, rhs, inputs[2]],
        "millstream.ragged_dot",
        backend_config=ir.StringAttr.get(config),
    ).results


def _canonical_orders(operands: Any, numbers: Any) -> list[list[int]]:
    """The axes that make the operands `[m, k]` and `[g, k, n]` or `[m, n]`, if there are such."""
    (summed, rhs_summed), (batch, _) = numbers.dot_dimension_numbers
    (ragged,) = numbers.lhs_ragged_dimensions
    leading = [*numbers.rhs_group_dimensions, *rhs_summed]
    ranks = [it.ndim for it in operands]
    if batch or len(summed) != 1 or ranks != [2, len(leading) + 1, 1]:
        return []
    return [[ragged, 1 - ragged], [*leading, *set(range(ranks[1])) - set(leading)]]
