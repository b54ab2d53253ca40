"""Finds the devices of JAX's own that millstream's pass for."""

from collections.abc import Callable
from functools import cache
from typing import Any

import jax

from millstream._patching import wrap
from millstream.jax_plugin import internals
from millstream.jax_plugin.devices import CPU, CUDA, PLATFORM, passes_for_cuda


def install() -> None:
    wrap(internals.xla_client, "generate_pjrt_gpu_plugin_options", _share_the_card)


def _share_the_card(original: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """For its first array, JAX's plugin would take three quarters of the card's memory."""
    is_shared = PLATFORM in (jax.config.values["jax_platforms"] or PLATFORM)
    return original() | ({"preallocate": False} if is_shared else {})


def device_count() -> int:
    """How many devices a fallback can use."""
    ours = internals.our_client()
    client = ours if passes_for_cuda(ours) else internals.backends().get(CPU)
    return client.device_count() if client and jax.process_count() == 1 else 0


def client() -> Any:
    if not passes_for_cuda(internals.our_client()):
        return internals.get_backend(CPU)
    return internals.backends().get(CUDA) or _unlisted_cuda_client()


@cache
def _unlisted_cuda_client() -> Any:
    """`JAX_PLATFORMS` has left it out, so it starts only now that a program needs it."""
    return internals.xla_bridge._init_backend(CUDA)


def devices_for(ours: list[Any]) -> list[Any]:
    if passes_for_cuda(ours[0].client):
        return [client().device_from_local_hardware_id(it.local_hardware_id) for it in ours]
    return list(client().local_devices()[: len(ours)])
