"""Chooses the rule that lowers each primitive for millstream's devices.

millstream's own rule comes first. Then, where JAX has both, its portable rule, which fuses better
than the one for XLA. Any other primitive takes the rule that stock JAX would, or else the CPU's.
Exports and JAX's own devices are left alone.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax.interpreters import mlir as public_mlir

from millstream._patching import wrap
from millstream.jax_plugin import internals, stock
from millstream.jax_plugin.devices import CPU, PLATFORM, is_ours, stock_platform
from millstream.jax_plugin.internals import Primitive, common_rules, platform_rules, register_rule

# Where JAX defines the primitives that have portable rules.
CORE_MODULES = ("jax._src.lax.", "jax._src.random.", "jax._src.prng")
# Others whose portable rules beat the CPU library's kernels. Importing their modules would be slow.
PORTABLE_ON_CPU = frozenset({"bcsr_dot_general"})


class ForStock(internals.mlir.LoweringParameters):
    """Marks a lowering that XLA will compile, though its arrays are millstream's."""


def install() -> None:
    # JAX's rule is plain StableHLO, but is registered only for its own GPUs.
    register_rule(internals.pbroadcast_p, internals.pbroadcast_lowering)
    for primitive, rule in internals.CALLBACK_RULES.items():
        register_rule(primitive, rule, calls_back=True)
    for primitive in _core_primitives() & common_rules.keys():
        platform_rules[PLATFORM].setdefault(primitive, common_rules[primitive])
    wrap(internals.mlir, "_get_lowering_rules", _choose_rule)
    for module in (internals.callback, public_mlir):
        wrap(module, "emit_python_callback", _emit_callback)
    sampling = sys.modules[jax.random.gamma.__globals__["__name__"]]
    if hasattr(sampling, "_gamma_grad"):
        wrap(sampling, "_gamma_grad", _gamma_gradient)


def _core_primitives() -> set[Primitive]:
    modules = [each for name, each in sys.modules.copy().items() if name.startswith(CORE_MODULES)]
    return {it for each in modules for it in vars(each).values() if isinstance(it, Primitive)}


class _AsIf:
    """A module context that differs from the real one only in the platform that it names."""

    def __init__(self, context: Any, platform: str) -> None:
        self._context = context
        self.platforms = (platform,)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)


def _is_for_us(context: Any) -> bool:
    return (
        is_ours(context.backend)
        and tuple(context.platforms) == (stock_platform(context.backend),)
        and not context.lowering_parameters.for_export
        and not isinstance(context.lowering_parameters, ForStock)
    )


def _choose_rule(original: Callable[..., Any], context: Any, primitive: Any, *more: Any) -> Any:
    if not _is_for_us(context):
        return original(context, primitive, *more)
    (platform,) = context.platforms
    is_portable = platform == CPU and primitive.name in PORTABLE_ON_CPU
    if is_portable or primitive in platform_rules[PLATFORM]:
        platform = PLATFORM
    elif primitive not in platform_rules[platform] and primitive not in common_rules:
        platform = CPU
    rules, common, inline = original(_AsIf(context, platform), primitive, *more)
    return {}, rules.get(platform, rules.get(CPU, common)), inline


def _emit_callback(original: Callable[..., Any], ctx: Any, *args: Any, **options: Any) -> Any:
    """JAX lowers callbacks to plain send and receive ops, but only when it sees a TPU."""
    if _is_for_us(ctx.module_context):
        devices = getattr(ctx.module_context.axis_context, "num_devices", 1)
        # Only XLA calls back with each shard. If it cannot, the callback gets the whole array.
        falls_back = options.get("partitioned") and 1 < devices <= stock.device_count()
        options["partitioned"] = bool(falls_back)
        if not falls_back:
            ctx = ctx.replace(module_context=_AsIf(ctx.module_context, "tpu"))
    return original(ctx, *args, **options)


def _gamma_gradient(original: Callable[..., Any], sample: Any, shape: Any, **options: Any) -> Any:
    """For a CPU, JAX would loop over the elements."""
    gradients = jax.vmap(partial(original, **options))(sample.ravel(), shape.ravel())
    return gradients.reshape(shape.shape)
