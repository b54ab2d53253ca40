"""Wraps the calls that may be made, or under way, before JAX first looks for devices."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path

from millstream import _native


def attach(_jax: object) -> None:
    """Runs as JAX is imported. If this JAX does not fit, `initialize` says so later."""
    if not _native.is_off():
        with suppress(ImportError, AttributeError):
            install()


def adjust_serialization(module: object) -> None:
    if not _native.is_off():
        with suppress(ImportError, AttributeError):
            from millstream.jax_plugin import stock_executable

            stock_executable.adjust_serialization(module)


@cache
def install() -> None:
    from millstream.jax_plugin import (
        default_platform,
        fallback,
        hlo_passes,
        internals,
        kernels,
        mixing,
        stock,
    )

    internals.hide_frames_in(str(Path(__file__).parents[1]) + os.sep)
    default_platform.install()
    fallback.install()
    hlo_passes.install()
    kernels.install()
    mixing.install()
    stock.install()
