"""Keeps track of the passes that a program adds to XLA, which only a fallback can run."""

from collections.abc import Callable
from typing import Any

from jax.errors import JaxRuntimeError

from millstream._explain import UNSUPPORTED
from millstream._patching import wrap
from millstream.jax_plugin import internals
from millstream.jax_plugin.devices import PLATFORM, is_ours, stock_platform

_registered: set[tuple[str, int]] = set()


def install() -> None:
    transforms = internals.xla_transform
    wrap(transforms._xla, "register_xla_transform", _register)
    wrap(transforms._xla, "clear_xla_transform", _clear)
    # Before jax 0.11, a plugin that takes no passes is skipped.
    if hasattr(transforms, "_normalize_platforms"):
        wrap(transforms, "_normalize_platforms", _without_ours)


def refuse_any(client: Any) -> None:
    if _registered and is_ours(client):
        raise JaxRuntimeError(f"{UNSUPPORTED} a program's own HLO passes")


def _register(
    original: Callable[..., Any], name: str, stage: int, *more: Any, **named: Any
) -> None:
    original(name, stage, *more, **named)
    _registered.add((name, stage))


def _clear(original: Callable[..., Any], name: str, stage: int) -> Any:
    _registered.discard((name, stage))
    return original(name, stage)


def _without_ours(original: Callable[..., Any], platforms: Any) -> list[str]:
    names: list[str] = original(platforms)
    if (ours := internals.our_client()) is None:
        return names
    return list(dict.fromkeys(stock_platform(ours) if name == PLATFORM else name for name in names))
