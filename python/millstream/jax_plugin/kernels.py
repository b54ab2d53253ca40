"""Finds the kernels that libraries have registered, and that a program here can call."""

import re
from collections.abc import Callable
from typing import Any

from millstream._patching import wrap
from millstream.jax_plugin import internals
from millstream.jax_plugin.devices import CPU, passes_for_cuda

# What XLA calls the platforms that kernels are registered for.
XLA_CUDA = "CUDA"
CALLBACKS = re.compile("xla_ffi.*python_[cg]pu_callback")

# Only XLA can make and free a kernel's state, so programs that call these fall back. jaxlib's
# registry does not say which have one.
_stateful: set[str] = set()
# These go into the registry of JAX's plugin, which cannot be read.
_for_cuda: dict[str, object] = {}


def install() -> None:
    wrap(internals.xla_client, "register_custom_call_target", _register)
    for name, kernel, version, _ in internals.waiting_kernels.get(XLA_CUDA, []):
        _note(name, kernel, XLA_CUDA, version)


def _register(original: Callable[..., Any], *args: Any, **options: Any) -> Any:
    outcome = original(*args, **options)
    _note(*args, **options)
    return outcome


def _note(
    name: str | bytes, fn: Any, platform: str = CPU, api_version: int = 0, *_: Any, **__: Any
) -> None:
    name = name.decode() if isinstance(name, bytes) else name
    if isinstance(fn, dict) and "instantiate" in fn:
        _stateful.add(name)
    if internals.xla_client.xla_platform_names.get(platform, platform).upper() == XLA_CUDA:
        is_one_stage = api_version and not isinstance(fn, dict)
        _for_cuda[name] = {"execute": fn} if is_one_stage else fn


def find(name: str) -> tuple[object, bool] | None:
    """The kernel, and whether it is for CUDA."""
    if name in _stateful or CALLBACKS.fullmatch(name):
        return None
    if name in _for_cuda and passes_for_cuda(internals.our_client()):
        return _for_cuda[name], True
    for_cpu = internals.custom_call_targets(CPU)
    return (for_cpu[name], False) if name in for_cpu else None
