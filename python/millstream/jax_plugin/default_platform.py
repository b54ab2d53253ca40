"""Makes the name that `jax.default_backend()` gives lead back to the default devices.

"gpu" is only an alias, and is pointed at them. "cpu" otherwise asks for stock JAX's. A subclass of
`str` could not be saved as YAML, so the two are told apart by identity.
"""

from collections.abc import Callable
from typing import Any

import jax

from millstream._patching import wrap
from millstream.jax_plugin import internals
from millstream.jax_plugin.devices import CPU, CUDA, GPU, PLATFORM, passes_for_cpu, passes_for_cuda

_OUR_CPU = "".join(CPU)


def install() -> None:
    wrap(jax, "default_backend", _name)
    # JAX caches its answers by equal names, so the name is replaced before it gets that far.
    for name in ("devices", "local_devices", "device_count", "local_device_count", "live_arrays"):
        wrap(jax, name, _find)
    wrap(internals.xla_bridge, "canonicalize_platform", _expand_alias)
    wrap(internals.xla_bridge, "_get_backend_uncached", _find_client)


def _name(original: Callable[[], str]) -> str:
    name = original()
    return _OUR_CPU if passes_for_cpu(internals.get_backend()) else name


def _find(original: Callable[..., Any], *args: Any, **named: Any) -> Any:
    return original(*map(_real_name, args), **{key: _real_name(it) for key, it in named.items()})


def _real_name(argument: Any) -> Any:
    return PLATFORM if argument is _OUR_CPU else argument


def _expand_alias(original: Callable[[str], str], platform: str) -> str:
    """JAX would refuse it unless its own CUDA plugin had started."""
    is_ours = platform == GPU and passes_for_cuda(internals.our_client())
    return CUDA if is_ours else original(platform)


def _find_client(original: Callable[..., Any], platform: Any = None) -> Any:
    settings = jax.config.values
    name = platform or settings.get("jax_xla_backend") or settings.get("jax_platform_name")
    is_free = name == GPU or (name == CUDA and CUDA not in internals.backends())
    ours = internals.our_client()
    return ours if is_free and passes_for_cuda(ours) else original(platform)
