"""JAX's private names that the plugin uses. Importing this fails if one of them has moved."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import jax
from jax._src import callback, compilation_cache, compiler, dlpack, xla_bridge, xla_transform
from jax._src.array import ArrayImpl
from jax._src.checkify import check_lowering_rule, check_p
from jax._src.core import Primitive  # Importing `jax.extend` would bring in all of Pallas.
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax._src.debugging import (
    debug_callback_lowering,
    debug_callback_p,
    debug_print_lowering_rule,
    debug_print_p,
)
from jax._src.dispatch import ArrayCopySemantics
from jax._src.distributed import global_state
from jax._src.interpreters import mlir, pxla
from jax._src.interpreters.mlir import _lowerings as common_rules
from jax._src.interpreters.mlir import _platform_specific_lowerings as platform_rules
from jax._src.interpreters.pxla import batched_device_put, shard_arg_handlers
from jax._src.lax import linalg
from jax._src.lax.lax import ragged_dot_general_p
from jax._src.lax.parallel import _pbroadcast_lowering as pbroadcast_lowering
from jax._src.lax.parallel import pbroadcast_p
from jax._src.sharding_impls import GSPMDSharding
from jax._src.source_info_util import register_exclusion as hide_frames_in
from jax._src.stages import DeviceAssignmentMismatchError
from jax._src.xla_bridge import _nonexperimental_plugins, backends, get_backend, register_plugin
from jaxlib import xla_client
from jaxlib._jax import (
    buffer_to_dlpack_managed_tensor,
    custom_call_targets,
    dlpack_managed_tensor_to_buffer,
    hlo_module_cost_analysis,
)
from jaxlib.xla_client import _custom_callback as waiting_kernels

from millstream._patching import wrap
from millstream.jax_plugin.devices import PLATFORM, is_ours

__all__ = [
    "CALLBACK_RULES",
    "INTERRUPTIBLE_READER",
    "ArrayCopySemantics",
    "ArrayImpl",
    "DeviceAssignmentMismatchError",
    "GSPMDSharding",
    "Primitive",
    "backends",
    "batched_device_put",
    "buffer_to_dlpack_managed_tensor",
    "callback",
    "called_from_python",
    "common_rules",
    "compiler",
    "cudnn",
    "custom_call_targets",
    "dlpack",
    "dlpack_managed_tensor_to_buffer",
    "get_backend",
    "hide_frames_in",
    "hlo_module_cost_analysis",
    "linalg",
    "mlir",
    "our_client",
    "pbroadcast_lowering",
    "pbroadcast_p",
    "platform_rules",
    "process_count",
    "pxla",
    "ragged_dot_general_p",
    "register_platform",
    "register_rule",
    "shard_arg_handlers",
    "waiting_kernels",
    "xla_bridge",
    "xla_client",
    "xla_transform",
]

# The array's method under which jaxlib looks for signals while it waits.
INTERRUPTIBLE_READER = "_value"
# JAX picks the highest by default, and gives CUDA 500.
PRIORITY = 600
CALLBACK_RULES: dict[Any, Callable[..., Any]] = {
    debug_callback_p: debug_callback_lowering,
    debug_print_p: debug_print_lowering_rule,
    check_p: check_lowering_rule,
}
# What the plugin wraps or replaces.
WRAPPED = (
    callback.emit_python_callback,
    compilation_cache.is_cache_used,
    compiler.compile_or_get_cached,
    cudnn._dot_product_attention_bwd_p_wrapper,
    cudnn._dot_product_attention_fwd_p_wrapper,
    dlpack._check_device,
    dlpack._place_array,
    dlpack._to_dlpack,
    mlir._get_lowering_rules,
    pxla.MeshComputation.cost_analysis,
    pxla.UnloadedMeshExecutable.load,
    pxla.lower_sharding_computation,
    xla_bridge._backend_factories,
    xla_bridge._get_backend_uncached,
    xla_bridge._init_backend,
    xla_bridge.canonicalize_platform,
    xla_client.generate_pjrt_gpu_plugin_options,
    xla_client.register_custom_call_target,
    xla_transform._xla.clear_xla_transform,
    xla_transform._xla.register_xla_transform,
)


def our_client() -> Any:
    """None, if millstream is not in use."""
    return backends().get(PLATFORM)


def process_count() -> int:
    """Unlike `jax.process_count`, this starts no platform."""
    return global_state.num_processes if global_state.client else 1


def register_platform(library: str, options: Callable[[], Any]) -> None:
    _nonexperimental_plugins.add(PLATFORM)
    register_plugin(PLATFORM, priority=PRIORITY, library_path=library, options=options)
    wrap(compilation_cache, "is_cache_used", _is_cache_used)


def _is_cache_used(original: Callable[..., Any], client: Any) -> Any:
    """For a CPU, JAX hashes every program, even when it has nowhere to keep them."""
    has_cache = (
        jax.config.values["jax_compilation_cache_dir"] or compilation_cache._cache is not None
    )
    return original(client) and (has_cache or not is_ours(client))


def register_rule(primitive: Any, rule: Callable[..., Any], calls_back: bool = False) -> None:
    """Each use of a rule that calls back needs channels of its own, so JAX must not cache it."""
    mlir.register_lowering(primitive, rule, platform=PLATFORM, cacheable=not calls_back)


def called_from_python(executable: Any, context: Callable[[], Any] = nullcontext) -> Any:
    """jaxlib's own dispatch would pass it another client's arrays as they are, and crash."""
    call = executable.build_unsafe_call()

    def call_in_context(*arrays: Any) -> Any:
        with context():
            return call(*arrays)

    executable._unsafe_call = call_in_context
    return executable
