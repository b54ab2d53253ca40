"""Runs an executable of XLA's on arrays that are millstream's, and loads and saves such ones."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import jax
import numpy as np
from jax.errors import JaxRuntimeError
from jax.experimental.layout import Format, Layout

from millstream import _native
from millstream._patching import wrap
from millstream.jax_plugin import dlpack, internals, stock
from millstream.jax_plugin.devices import GPU, is_ours

# Each device with the one that takes its place.
Pairs = tuple[tuple[Any, Any], ...]


def adjust_serialization(module: Any) -> None:
    def save(original: Callable[..., Any], pickler: Any, item: Any) -> Any:
        return original(pickler, item.executable if isinstance(item, StockExecutable) else item)

    def load(original: Callable[..., Any], unpickler: Any, saved: Any) -> Any:
        try:
            return original(unpickler, saved)
        except JaxRuntimeError as error:
            if not is_ours(unpickler.backend) or "not a millstream executable" not in str(error):
                raise
        ours = unpickler.execution_devices
        theirs = stock.devices_for(list(ours))
        loaded = stock.client().deserialize_executable(saved[1], type(ours)(tuple(theirs)))
        return StockExecutable(loaded, list(ours), theirs)

    wrap(module._JaxPjrtPickler, "persistent_id", save)
    wrap(module._JaxPjrtUnpickler, "persistent_load", load)


def _move(array: Any, sharding: Any) -> Any:
    """The same shards on other devices, in the same memory where that can be shared."""
    devices = sharding._device_assignment
    if devices[0].platform == GPU and array.dtype in dlpack.TYPES and array.size:
        lent = list(map(dlpack.lend, array._arrays, devices))
        return internals.ArrayImpl(array.aval, sharding, lent, committed=True, _skip_checks=True)
    shards = list(map(np.asarray, array._arrays))
    moved = internals.batched_device_put(array.aval, sharding, shards, devices)
    order = array.format.layout.major_to_minor
    is_in_rows = list(order) == sorted(order)
    return moved if is_in_rows else jax.device_put(moved, Format(Layout(order), sharding))


@lru_cache(4096)
def _on_other_devices(sharding: Any, rank: int, pairs: Pairs) -> Any:
    return internals.GSPMDSharding(
        tuple(map(dict(pairs).get, sharding._device_assignment)),
        sharding._to_xla_hlo_sharding(rank),
        memory_kind=sharding.memory_kind,
    )


class StockExecutable:
    """XLA's executable, for arrays that are on millstream's devices."""

    def __init__(self, executable: Any, ours: list[Any], theirs: list[Any]) -> None:
        self.executable = executable
        self._there = tuple(zip(ours, theirs, strict=True))
        self._back = tuple(zip(theirs, ours, strict=True))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.executable, name)

    def local_devices(self) -> list[Any]:
        return [ours for ours, _ in self._there]

    def execute_sharded(self, arrays: Sequence[Any], **options: Any) -> Any:
        _native.count_fallback()
        results = self.executable.execute_sharded(list(map(self._send, arrays)), **options)
        return _StockResults(results, self._back)

    def _send(self, array: Any) -> Any:
        return _move(array, _on_other_devices(array.sharding, array.ndim, self._there))


class _StockResults:
    def __init__(self, results: Any, back: Pairs) -> None:
        self._results = results
        self._back = back

    def __getattr__(self, name: str) -> Any:
        return getattr(self._results, name)

    def consume_with_handlers(self, handlers: Sequence[Any], **options: Any) -> list[Any]:
        outputs = self._results.consume_with_handlers([list] * len(handlers), **options)
        return [
            make(list(map(self._receive, shards)))
            for make, shards in zip(handlers, outputs, strict=True)
        ]

    def _receive(self, shard: Any) -> Any:
        return _move(shard, _on_other_devices(shard.sharding, shard.ndim, self._back))
