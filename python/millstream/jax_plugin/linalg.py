"""Lowering rules for the factorisations that JAX has no dependable portable form of."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from jax.interpreters.mlir import LoweringRuleContext, dtype_to_ir_type
from jax.lax.linalg import eig_p, eigh_p, lu_p, svd_p, tridiagonal_solve_p
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from millstream.jax_plugin.internals import Primitive, platform_rules, register_rule

Results = Sequence[ir.Value]
Subset = tuple[int, int] | None


def register_rules() -> None:
    register_rule(lu_p, partial(_custom_call, "LuDecomposition", ""))
    for primitive, rule in ((eigh_p, _eigh), (svd_p, _svd), (eig_p, _eig)):
        register_rule(primitive, partial(_unless_a_library_can, primitive, rule))
    register_rule(tridiagonal_solve_p, _tridiagonal_solve)


def _unless_a_library_can(
    primitive: Primitive,
    own: Callable[..., Results],
    ctx: LoweringRuleContext,
    matrix: ir.Value,
    **options: Any,
) -> Results:
    """Stock JAX would call LAPACK or cuSOLVER, and the importer decides whether that call stays."""
    (platform,) = ctx.module_context.platforms
    # Each lacks some of the algorithms that a program may name.
    with suppress(NotImplementedError):
        if stock := platform_rules[platform].get(primitive):
            rule: Callable[..., Any] = stock.rule
            return list(rule(ctx, matrix, **options))
    return own(ctx, matrix, **options)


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
