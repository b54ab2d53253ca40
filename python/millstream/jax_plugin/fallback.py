"""Runs on JAX's own devices a program that millstream cannot compile.

The program is lowered again by JAX's rules, and XLA compiles it. Its arrays stay millstream's, and
are lent or copied for each call.
"""

import weakref
from collections.abc import Callable
from contextvars import ContextVar
from copy import copy
from dataclasses import fields
from inspect import signature
from typing import Any

import jax
import numpy as np
from jax.errors import JaxRuntimeError

from millstream import _native
from millstream._explain import UNSUPPORTED
from millstream._patching import wrap
from millstream.jax_plugin import hlo_passes, internals, stock
from millstream.jax_plugin.devices import CPU, is_ours
from millstream.jax_plugin.lowering import ForStock
from millstream.jax_plugin.stock_executable import StockExecutable, on_stock

# Among the arguments that follow the jaxpr, in the function that is wrapped.
IN_SHARDINGS, DONATED = 2, 6

_is_for_stock = ContextVar("is_for_stock", default=False)
# JAX asks for these again at each call, and expects a cache.
_refused_modules: weakref.WeakSet[Any] = weakref.WeakSet()


def install() -> None:
    wrap(internals.pxla, "lower_sharding_computation", _lower)
    wrap(internals.pxla.MeshComputation, "compile", _compile)
    wrap(internals.pxla.MeshComputation, "cost_analysis", _estimate_cost)
    wrap(internals.pxla.UnloadedMeshExecutable, "load", _load)
    wrap(internals.compiler, "compile_or_get_cached", _compile_module)
    wrap(jax.stages.Traced, "lower", _lower_ahead)
    wrap(jax.stages.Lowered, "compile", _compile_ahead)


def _lower(original: Callable[..., Any], jaxpr: Any, *args: Any, **options: Any) -> Any:
    def lower_for_stock() -> Any:
        given = options["lowering_parameters"]
        marked = ForStock(**{field.name: getattr(given, field.name) for field in fields(given)})
        changed = list(args)
        # On a card, nothing shows whether another array shares a pinned one's memory.
        changed[DONATED] = tuple(
            is_donated and getattr(sharding, "memory_kind", None) != "pinned_host"
            for is_donated, sharding in zip(args[DONATED], args[IN_SHARDINGS], strict=True)
        )
        return original(source(), *changed, **options | {"lowering_parameters": marked})

    # JAX caches the lowering for as long as anything else holds the jaxpr.
    source = weakref.ref(jaxpr)
    lowered = original(jaxpr, *args, **options)
    if is_ours(lowered.compile_args["backend"]):
        lowered.source, lowered.lower_for_stock = source, lower_for_stock
    return lowered


def _lower_ahead(original: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """This may outlive its function, so it gets a lowering of its own that holds the jaxpr."""
    lowered = original(*args, **options)
    if hasattr(lowered._lowering, "source"):
        own = lowered._lowering = copy(lowered._lowering)
        own.jaxpr, own._executable = own.source(), None
    return lowered


def _can_fall_back(lowered: Any) -> bool:
    if not hasattr(lowered, "source"):
        return False
    return bool(lowered.compile_args["num_devices"] <= stock.device_count())


def _compile(original: Callable[..., Any], lowered: Any, *args: Any, **options: Any) -> Any:
    if lowered.stablehlo() not in _refused_modules:
        try:
            if not _is_for_stock.get():
                hlo_passes.refuse_any(lowered.compile_args["backend"])
            return original(lowered, *args, **options)
        except JaxRuntimeError as error:
            if UNSUPPORTED not in str(error) or not _can_fall_back(lowered):
                raise
            _native.note_refusal(_name(lowered), str(error).removeprefix("UNIMPLEMENTED: "))
        _refused_modules.add(lowered.stablehlo())
    lower = lowered.lower_for_stock
    if any(args) or any(options.values()):
        return _compile_for_stock(lower, *args, **options)
    # This is where JAX keeps a plain compile, and a fallback comes here at each call.
    lowered._executable = lowered._executable or _compile_for_stock(lower)
    return lowered._executable


def _name(lowered: Any) -> str:
    return str(lowered.stablehlo().operation.attributes["sym_name"].value)


def _compile_for_stock(lower: Callable[[], Any], *args: Any, **options: Any) -> Any:
    before = _is_for_stock.set(True)
    try:
        return lower().compile(*args, **options)
    finally:
        _is_for_stock.reset(before)


def _load(original: Callable[..., Any], unloaded: Any) -> Any:
    executable = original(unloaded)
    is_stock = isinstance(unloaded.xla_executable, StockExecutable)
    return internals.called_from_python(executable) if is_stock else executable


def _compile_ahead(original: Callable[..., Any], lowered: Any, *args: Any, **options: Any) -> Any:
    """Programs search `as_text()` for XLA's own words, so it shows what XLA would have made."""
    compiled = original(lowered, *args, **options)
    if _can_fall_back(lowering := lowered._lowering):
        # Holding the lowering itself would make a cycle.
        lower, jaxpr = lowering.lower_for_stock, lowering.source()
        compiled._executable.jaxpr = jaxpr
        compiled._executable.as_text = lambda: _compile_for_stock(lower, *args, **options).as_text()
    return compiled


def _estimate_cost(original: Callable[..., Any], lowered: Any) -> Any:
    """JAX has no estimate for a plugin's program before it is compiled, but its CPU client has."""
    if not _can_fall_back(lowered) or CPU not in internals.backends():
        return original(lowered)
    module = lowered.lower_for_stock().hlo().as_hlo_module()
    return internals.hlo_module_cost_analysis(internals.get_backend(CPU), module)


def _compile_module(original: Callable[..., Any], client: Any, *args: Any, **named: Any) -> Any:
    if not (_is_for_stock.get() and is_ours(client)):
        return original(client, *args, **named)
    given = signature(original).bind(stock.client(), *args, **named).arguments
    ours, options = given["executable_devices"], given["compile_options"]
    theirs = stock.devices_for(list(ours))
    given["executable_devices"] = type(ours)(tuple(theirs))
    if "devices" in given:
        given["devices"] = np.array(theirs, object).reshape(given["devices"].shape)
    ids = np.reshape([it.id for it in theirs], (options.num_replicas, options.num_partitions))
    options.device_assignment = type(options.device_assignment).create(ids)
    return on_stock(original(**given), list(ours), theirs)
