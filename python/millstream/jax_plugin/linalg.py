"""Chooses, for each factorisation, between millstream's op and stock JAX's library call."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from jax.interpreters.mlir import LoweringRuleContext, dtype_to_ir_type
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from millstream.jax_plugin.devices import CPU
from millstream.jax_plugin.internals import (
    Primitive,
    common_rules,
    linalg,
    platform_rules,
    register_rule,
)

Results = Sequence[ir.Value]
Subset = tuple[int, int] | None

# The signs of their vectors follow from each step of the library's iterations.
SPECTRA = (linalg.eig_p, linalg.eigh_p, linalg.svd_p)
# The fewest matrices for which speed counts for more than those signs.
LARGE_BATCH = 32


def register_rules() -> None:
    own: dict[Primitive, Callable[..., Any]] = {
        linalg.lu_p: partial(_custom_call, "LuDecomposition", ""),
        linalg.eigh_p: _eigh,
        linalg.svd_p: _svd,
        linalg.eig_p: _eig,
        linalg.tridiagonal_solve_p: _tridiagonal_solve,
    }
    for primitive in (
        linalg.cholesky_p,
        linalg.cholesky_update_p,
        linalg.geqrf_p,
        linalg.householder_product_p,
        linalg.lu_pivots_to_permutation_p,
        linalg.ormqr_p,
    ):
        own[primitive] = common_rules[primitive].rule
    for primitive, rule in own.items():
        register_rule(primitive, partial(_lower, primitive, rule))


def _lower(
    primitive: Primitive,
    own: Callable[..., Results],
    ctx: LoweringRuleContext,
    *inputs: ir.Value,
    **options: Any,
) -> Results:
    (platform,) = ctx.module_context.platforms
    stock: Any = platform_rules[platform].get(primitive)
    # Of LAPACK's calls, the importer keeps only those whose signs are read.
    is_own = (
        primitive not in SPECTRA if platform == CPU else _leads_on_cuda(primitive, ctx, options)
    )
    if stock and not is_own:
        # Each library lacks some of the algorithms that a program may name.
        with suppress(NotImplementedError):
            return list(stock.rule(ctx, *inputs, **options))
    return own(ctx, *inputs, **options)


def _leads_on_cuda(primitive: Primitive, ctx: LoweringRuleContext, options: dict[str, Any]) -> bool:
    """Fitted on an H200. An op also stays in a loop's graph, which a library's call splits."""
    # A library's call is not partitioned.
    if getattr(ctx.module_context.axis_context, "num_devices", 1) > 1:
        return True
    operands: Any = ctx.avals_in
    if primitive is linalg.lu_pivots_to_permutation_p:
        return False
    if primitive is linalg.tridiagonal_solve_p:
        return bool(operands[0].shape[-1] <= 128)
    *batch, rows, columns = operands[0].shape
    count, side = math.prod(batch), min(rows, columns)
    if count * side == 0:
        return True
    # Only real matrices have kernels that keep them on the chip.
    is_real = operands[0].dtype.kind != "c"
    if primitive in (linalg.cholesky_p, linalg.lu_p):
        widest = 32 if primitive is linalg.lu_p else 512 // max(operands[0].dtype.itemsize, 4)
        is_one_launch = is_real and max(rows, columns) <= widest
        return bool(is_one_launch or side <= (32 if count == 1 else 16))
    if primitive in (linalg.geqrf_p, linalg.householder_product_p):
        return bool(side <= (512 if count >= 4 else 64))
    if primitive is linalg.eigh_p:
        is_many = side <= 32 and count >= LARGE_BATCH
        return bool(is_many if is_real else side <= 4 and count >= 1 << 14)
    if primitive is linalg.svd_p and (count >= LARGE_BATCH or not options["compute_uv"]):
        # Past 32 rows or columns, cuSOLVER takes the matrices one by one.
        return bool(side <= 16 or (count >= 4 and max(rows, columns) > 32 and side <= 256))
    return False


def _custom_call(target: str, config: str, ctx: LoweringRuleContext, *inputs: ir.Value) -> Results:
    results: Sequence[Any] = ctx.avals_out
    types = [ir.RankedTensorType.get(out.shape, dtype_to_ir_type(out.dtype)) for out in results]
    config_attribute = ir.StringAttr.get(config)
    return list(
        stablehlo.CustomCallOp(types, inputs, target, backend_config=config_attribute).results
    )


def _words(**options: bool) -> str:
    return ",".join(word for word, is_set in options.items() if is_set)


def _require_whole_spectrum(matrix: ir.Value, subset: Subset) -> None:
    if subset not in (None, (0, min(ir.RankedTensorType(matrix.type).shape[-2:]))):
        raise NotImplementedError("millstream does not support subset_by_index")


def _eigh(
    ctx: LoweringRuleContext, matrix: ir.Value, *, lower: bool, subset_by_index: Subset, **_: Any
) -> Results:
    _require_whole_spectrum(matrix, subset_by_index)
    return _custom_call("Eigh", str(int(lower)), ctx, matrix)


def _svd(
    ctx: LoweringRuleContext,
    matrix: ir.Value,
    *,
    full_matrices: bool,
    compute_uv: bool,
    subset_by_index: Subset,
    **_: Any,
) -> Results:
    _require_whole_spectrum(matrix, subset_by_index)
    config = _words(vectors=compute_uv, full=full_matrices)
    return _custom_call("millstream.svd", config, ctx, matrix)


def _eig(
    ctx: LoweringRuleContext,
    matrix: ir.Value,
    *,
    compute_left_eigenvectors: bool,
    compute_right_eigenvectors: bool,
    **_: Any,
) -> Results:
    config = _words(left=compute_left_eigenvectors, right=compute_right_eigenvectors)
    return _custom_call("millstream.eig", config, ctx, matrix)


def _tridiagonal_solve(
    ctx: LoweringRuleContext, *inputs: ir.Value, perturb_singular: bool
) -> Results:
    """JAX's portable rule exchanges no rows."""
    config = _words(perturbed=perturb_singular)
    return _custom_call("millstream.tridiagonal_solve", config, ctx, *inputs)
