"""Adjusts the libraries that find a device again by a name that they made for it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax

from millstream._patching import wrap
from millstream.jax_plugin.devices import PLATFORM, is_ours, stock_platform


def adjust_keras(distribution: Any) -> None:
    """Keras names a device by its platform, and so would spread a model over JAX's own CPUs."""

    def list_devices(original: Callable[..., Any], device_type: str | None = None) -> Any:
        devices = jax.devices(device_type.lower() if device_type else None)
        return list(map(str, devices)) if is_ours(devices[0].client) else original(device_type)

    def find(original: Callable[..., Any], name: Any) -> Any:
        if isinstance(name, str) and name.startswith(PLATFORM):
            wanted = name if ":" in name else f"{name}:0"
            name = next((each for each in jax.devices(PLATFORM) if str(each) == wanted), name)
        return original(name)

    if hasattr(distribution, "_to_backend_device"):
        wrap(distribution, "list_devices", list_devices)
        wrap(distribution, "_to_backend_device", find)


def adjust_orbax(sharding: Any) -> None:
    """A checkpoint names the device of each array, and must load with or without millstream."""
    metadata: Any = getattr(sharding, "SingleDeviceShardingMetadata", None)

    def save(original: Callable[..., Any], jax_sharding: Any) -> Any:
        saved = original(jax_sharding)
        return replace(saved, device_str=_stock_names().get(saved.device_str, saved.device_str))

    def load(original: Callable[..., Any], saved: Any) -> Any:
        ours = {stock: own for own, stock in _stock_names().items()}
        name = saved.device_str.replace("TFRT_CPU_", "cpu:")
        return original(replace(saved, device_str=ours.get(name, saved.device_str)))

    if metadata:
        wrap(metadata, "from_jax_sharding", save)
        metadata.from_jax_sharding = staticmethod(metadata.from_jax_sharding)
        wrap(metadata, "to_jax_sharding", load)


def _stock_names() -> dict[str, str]:
    """What stock JAX would call each of millstream's devices."""
    return {
        str(device): f"{stock_platform(device.client)}:{device.id}"
        for device in jax.local_devices()
        if is_ours(device.client)
    }
