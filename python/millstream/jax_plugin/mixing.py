"""Lets one call take arrays from millstream's devices and from the stock ones that they pass for.

To a program written for stock JAX those are the same devices, and JAX would refuse the mixture.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from millstream._patching import wrap
from millstream.jax_plugin import internals, stock
from millstream.jax_plugin.devices import stock_platform
from millstream.jax_plugin.internals import DeviceAssignmentMismatchError

# Among the arguments of the function that is wrapped.
IN_SHARDINGS = 3
# On stock JAX nothing would have moved.
_ALLOWING_MOVES = partial(jax.transfer_guard_device_to_device, "allow")


def install() -> None:
    wrap(internals.pxla, "lower_sharding_computation", _lower)
    wrap(internals.pxla.MeshComputation, "compile", _compile)
    wrap(jax.stages.Compiled, "__call__", _call_compiled)


def _lower(original: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """The arguments move to millstream, unless the function itself names stock devices."""
    try:
        return original(*args, **options)
    except DeviceAssignmentMismatchError:
        for twins in _twins():
            moved = tuple(_moved(sharding, twins) for sharding in args[IN_SHARDINGS])
            changed = (*args[:IN_SHARDINGS], moved, *args[IN_SHARDINGS + 1 :])
            with suppress(DeviceAssignmentMismatchError):
                lowered = original(*changed, **options)
                lowered.is_mixed = True
                return lowered
        raise


def _twins() -> list[dict[Any, Any]]:
    """The device that passes for each stock one, and then the reverse."""
    client = internals.our_client()
    if client is None or stock_platform(client) not in internals.backends():
        return []
    own = client.local_devices()
    pairs = list(zip(stock.devices_for(own), own, strict=False))
    return [dict(pairs), {ours: theirs for theirs, ours in pairs}]


def _compile(original: Callable[..., Any], lowered: Any, *args: Any, **options: Any) -> Any:
    executable = original(lowered, *args, **options)
    if not hasattr(lowered, "is_mixed"):
        return executable
    return internals.called_from_python(executable, _ALLOWING_MOVES)


def _call_compiled(original: Callable[..., Any], compiled: Any, *args: Any, **named: Any) -> Any:
    """What was compiled ahead of time refuses an array that is committed to the other device."""
    try:
        return original(compiled, *args, **named)
    except ValueError:
        wanted = {
            it for each in jax.tree.leaves(compiled.input_shardings) for it in each.device_set
        }
        twins = next((twins for twins in _twins() if wanted <= set(twins.values())), {})
        arrays = [it for it in jax.tree.leaves((args, named)) if isinstance(it, jax.Array)]
        if not any(array.sharding.device_set <= twins.keys() for array in arrays):
            raise

    def move(x: Any) -> Any:
        return jax.device_put(x, _moved(x.sharding, twins)) if isinstance(x, jax.Array) else x

    with _ALLOWING_MOVES():
        args, named = jax.tree.map(move, (args, named))
    return original(compiled, *args, **named)


def _moved(sharding: Any, twins: dict[Any, Any]) -> Any:
    if isinstance(sharding, NamedSharding):
        mesh = sharding.mesh
        if isinstance(mesh, Mesh) and sharding.device_set <= twins.keys():
            devices = np.vectorize(twins.get, [object])(mesh.devices)
            return sharding.update(mesh=Mesh(devices, mesh.axis_names, axis_types=mesh.axis_types))
    elif getattr(sharding, "_device", None) in twins:
        return type(sharding)(twins[sharding._device], memory_kind=sharding.memory_kind)
    return sharding
