"""Passes arrays to and from other libraries as JAX's own devices would."""

from collections.abc import Callable
from typing import Any

import jax
import jax.dlpack
import jax.numpy as jnp
import numpy as np

from millstream import _native
from millstream._patching import wrap
from millstream.jax_plugin import internals
from millstream.jax_plugin.devices import CPU, is_ours, passes_for_cpu, passes_for_cuda
from millstream.jax_plugin.internals import ArrayCopySemantics, dlpack, shard_arg_handlers

# In bytes, of memory that compiled code reads where it lies.
ALIGNMENT = 64
TYPES = frozenset(np.dtype(each) for each in dlpack.SUPPORTED_DTYPES)
# DLPack's numbers for a card's memory and for pinned memory, and for CUDA's default stream.
ON_CARD, PINNED = 2, 3
DEFAULT_STREAM = 1


def install() -> None:
    _copy_when_asked()
    wrap(dlpack, "_to_dlpack", _export)
    for module in (dlpack, jax.dlpack):
        wrap(module, "from_dlpack", _import)
    wrap(dlpack, "_check_device", _check_device)
    wrap(dlpack, "_place_array", _place_import)


def _copy_when_asked() -> None:
    """JAX forgets `may_alias=False` for a NumPy array, and offers a device its memory anyway."""
    put = shard_arg_handlers[np.ndarray]

    def own(array: Any, sharding: Any, semantics: Any) -> Any:
        is_asked = semantics == ArrayCopySemantics.ALWAYS_COPY
        is_for_us = is_asked and is_ours(next(iter(sharding.device_set)).client)
        return np.array(array) if is_for_us and _native.uses_host_memory() else array

    def put_copies(arrays: Any, shardings: Any, layouts: Any, semantics: Any) -> Any:
        if ArrayCopySemantics.ALWAYS_COPY in semantics:
            arrays = list(map(own, arrays, shardings, semantics))
        return put(arrays, shardings, layouts, semantics)

    shard_arg_handlers.update(
        {kind: put_copies for kind, old in shard_arg_handlers.items() if old is put}
    )


def adopt(array: Any, device: Any) -> Any:
    """Another client's array in the same memory of a card's. Nothing else may have `array`."""
    capsule = internals.buffer_to_dlpack_managed_tensor(array, stream=None)
    return internals.dlpack_managed_tensor_to_buffer(capsule, device, None)


def view(array: Any, device: Any) -> Any:
    """Like `adopt`, but the result stands only for an address, and keeps nothing there alive."""
    capsule = internals.buffer_to_dlpack_managed_tensor(array, stream=None)
    return internals.dlpack_managed_tensor_to_buffer(_native.without_owner(capsule), device, None)


def _export(original: Callable[..., Any], array: Any, **options: Any) -> Any:
    (source,) = array.devices()
    if is_ours(source.client):
        # jaxlib ends an export through the array's buffer, even if the array has dropped that.
        array = array._rewrap_with_aval_and_sharding(array.aval, array.sharding)
    if is_ours(source.client) and _are_the_same(source, options["device"]):
        options["device"] = None
    if passes_for_cpu(source.client) and not _native.uses_host_memory():
        options["src_device"] = jax.local_devices(backend=CPU)[0]
        array = jax.device_put(array, options["src_device"])
    return original(array, **options)


def _are_the_same(ours: Any, other: Any) -> bool:
    """As far as DLPack can tell."""
    if other is None or other.platform != ours.platform:
        return False
    return bool(ours.platform == CPU or ours.local_hardware_id == other.local_hardware_id)


def _import(original: Callable[..., Any], array: Any, device: Any = None, copy: Any = None) -> Any:
    """An array of JAX's own stays where it is."""
    device = device or (array.device if isinstance(array, jax.Array) else None)
    client = internals.get_backend()
    if not (passes_for_cuda(client) and hasattr(array, "__dlpack_device__")):
        return original(array, device, copy)
    kind, card = array.__dlpack_device__()
    is_served = card in [it.local_hardware_id for it in client.local_devices()]
    if kind not in (ON_CARD, PINNED) or not is_served:
        return original(array, device, copy)
    # JAX would make it on its own plugin's device, and let that take it for the host's to copy it.
    source = client.device_from_local_hardware_id(card)
    (target,) = getattr(device, "device_set", [device or source])
    dlpack._check_device(target, source, copy)
    takes_stream = kind == ON_CARD and not dlpack._is_tensorflow_tensor(array)
    stream = DEFAULT_STREAM if takes_stream else None
    capsule = array.__dlpack__(stream=stream)
    view = internals.dlpack_managed_tensor_to_buffer(capsule, source, stream, None, int(kind))
    view = jnp.asarray(view, jax.dtypes.canonicalize_dtype(view.dtype))
    if target != source:
        return jax.device_put(view, target)
    return jax.device_put(view, may_alias=False) if copy else view


def _is_stood_in_for(source: Any, device: Any) -> bool:
    return source.platform == CPU and passes_for_cpu((device or jax.local_devices()[0]).client)


def _check_device(original: Callable[..., Any], device: Any, source: Any, copy: Any) -> Any:
    return original(device, device if _is_stood_in_for(source, device) else source, copy)


def _place_import(
    original: Callable[..., Any], array: Any, device: Any, source: Any, *more: Any, **options: Any
) -> Any:
    """JAX has made it on its own CPU device, where all later work on it would then run."""
    if _is_stood_in_for(source, device):
        source = device or jax.local_devices()[0]
        data = np.asarray(array)
        is_viewable = data.size and data.flags.c_contiguous and data.ctypes.data % ALIGNMENT == 0
        if is_viewable and _native.uses_host_memory():
            array = internals.dlpack_managed_tensor_to_buffer(array.__dlpack__(), source, None)
        else:
            array = jax.device_put(data, source)
    return original(array, device, source, *more, **options)
