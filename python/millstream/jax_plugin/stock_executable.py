"""Runs an executable of XLA's on arrays that are millstream's, and loads and saves such ones."""

import re
import threading
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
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
        return on_stock(loaded, list(ours), theirs)

    wrap(module._JaxPjrtPickler, "persistent_id", save)
    wrap(module._JaxPjrtUnpickler, "persistent_load", load)


def on_stock(executable: Any, ours: list[Any], theirs: list[Any]) -> "StockExecutable":
    kind = _LendingExecutable if ours[0].platform == GPU else StockExecutable
    return kind(executable, ours, theirs)


@lru_cache(4096)
def _on_other_devices(sharding: Any, rank: int, pairs: Pairs) -> Any:
    return internals.GSPMDSharding(
        tuple(map(dict(pairs).get, sharding._device_assignment)),
        sharding._to_xla_hlo_sharding(rank),
        memory_kind=sharding.memory_kind,
    )


def _on_host(shard: Any) -> Any:
    # A token passes for an empty array, but cannot be read.
    return (
        np.asarray(shard) if shard.size else np.empty(shard.block_until_ready().shape, shard.dtype)
    )


def _through_host(array: Any, pairs: Pairs) -> Any:
    """The same shards on other devices, in the same memory where those are CPUs."""
    sharding = _on_other_devices(array.sharding, array.ndim, pairs)
    shards = list(map(_on_host, array._arrays))
    moved = internals.batched_device_put(array.aval, sharding, shards, sharding._device_assignment)
    order = array.format.layout.major_to_minor if array.size else ()
    is_in_rows = list(order) == sorted(order)
    return moved if is_in_rows else jax.device_put(moved, Format(Layout(order), sharding))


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
        sent = [_through_host(array, self._there) for array in arrays]
        results = self.executable.execute_sharded(sent, **options)
        return _Results(results, partial(_through_host, pairs=self._back))


class _LendingExecutable(StockExecutable):
    """On a card, XLA works in the arrays' own memory, and so each call waits for it to finish."""

    def __init__(self, executable: Any, ours: list[Any], theirs: list[Any]) -> None:
        super().__init__(executable, ours, theirs)
        header = executable.hlo_modules()[0].to_string().partition("\n")[0]
        self._overwritten = [int(it) for it in re.findall(r"\}: \((\d+), \{", header)]
        self._take_over: Any = None
        # For each argument and address, the array that XLA last had there. It holds no memory.
        self._views: dict[tuple[int, int], Any] = {}
        self._lent: list[Any] = []
        self._turn = threading.RLock()
        # XLA has a pool of its own.
        _native.trim()

    def execute_sharded(self, arrays: Sequence[Any], **options: Any) -> Any:
        _native.count_fallback()
        with self._turn:
            arrays, views, self._views = self._with_own_memory(arrays), self._views, {}
            jax.block_until_ready(arrays)
            # They are kept even if the wait below is interrupted.
            self._lent = arrays
            sent = [self._send(position, array, views) for position, array in enumerate(arrays)]
            results = self.executable.execute_sharded(sent, with_tokens=True)
            token = results.consume_token()
            token.block_until_ready()
            self._lent = []
        givers = {
            _address(shard): (position, shard)
            for position in self._overwritten
            if _is_lendable(arrays[position])
            for shard in arrays[position]._arrays
        }
        return _Results(results, partial(self._receive, givers), token)

    def _with_own_memory(self, arrays: Sequence[Any]) -> list[Any]:
        """Donates to a program that does nothing, which copies only what another array shares."""
        arrays = list(arrays)
        given = [at for at in self._overwritten if arrays[at].sharding.memory_kind == "device"]
        if given and self._take_over is None:
            formats = [arrays[at].format for at in given]
            self._take_over = jax.jit(lambda all: all, out_shardings=formats, donate_argnums=0)
        if given:
            for at, own in zip(given, self._take_over([arrays[at] for at in given]), strict=True):
                arrays[at] = own
        return arrays

    def _send(self, position: int, array: Any, known: dict[tuple[int, int], Any]) -> Any:
        if not _is_lendable(array):
            return _through_host(array, self._there)
        shards, is_kept = [], position not in self._overwritten
        for shard, (_, device) in zip(array._arrays, self._there, strict=True):
            key = position, _address(shard)
            view = known.get(key)
            shards.append(dlpack.view(shard, device) if view is None else view)
            if is_kept:
                self._views[key] = shards[-1]
        if len(shards) == 1:
            return shards[0]
        sharding = _on_other_devices(array.sharding, array.ndim, self._there)
        return internals.ArrayImpl(array.aval, sharding, shards, committed=True, _skip_checks=True)

    def _receive(self, givers: dict[int, tuple[int, Any]], shard: Any) -> Any:
        if not _is_lendable(shard):
            return _through_host(shard, self._back)
        position, giver = givers.get(address := _address(shard), (0, None))
        if giver is None:
            return dlpack.adopt(shard, dict(self._back)[shard.device])
        if _form(giver) == _form(shard):
            self._views[position, address] = shard
            return giver
        return jax.device_put(dlpack.adopt(shard, giver.device), may_alias=False)


def _address(shard: Any) -> int:
    return int(shard.unsafe_buffer_pointer())


def _form(shard: Any) -> tuple[Any, ...]:
    return shard.shape, shard.dtype, shard._pjrt_layout


def _is_lendable(array: Any) -> bool:
    return array.dtype in dlpack.TYPES and 0 not in array.shape


class _Results:
    def __init__(self, results: Any, receive: Callable[[Any], Any], token: Any = None) -> None:
        self._results = results
        self._receive = receive
        self._token = token

    def __getattr__(self, name: str) -> Any:
        return getattr(self._results, name)

    def consume_token(self) -> Any:
        return self._token or self._results.consume_token()

    def consume_with_handlers(self, handlers: Sequence[Any], **options: Any) -> list[Any]:
        outputs = self._results.consume_with_handlers([list] * len(handlers), **options)
        return [
            make(list(map(self._receive, shards)))
            for make, shards in zip(handlers, outputs, strict=True)
        ]
