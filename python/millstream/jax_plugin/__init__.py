"""What JAX imports, through an entry point, when it first looks for devices."""

import atexit
import os
import re
import sys

import jax

from millstream import _native
from millstream.jax_plugin.accelerators import reason_to_yield
from millstream.jax_plugin.devices import CUDA, GPU, PLATFORM


def initialize() -> None:
    """Makes millstream JAX's default platform, unless it is off or does not fit this JAX."""
    if _native.is_off():
        return
    if reason := reason_to_yield():
        print(f"millstream: not used, as {reason}", file=sys.stderr)
        return
    # Importing these looks up every name that they need.
    try:
        from millstream.jax_plugin import (
            attention,
            dlpack,
            early,
            internals,
            kernels,
            linalg,
            lowering,
            ragged_dot,
            special,
        )

        early.install()
    except (ImportError, AttributeError) as error:
        print(f"millstream: not used, as jax {jax.__version__} differs: {error}", file=sys.stderr)
        return
    if internals.process_count() > 1:
        try:
            _native.check_transport()
        except RuntimeError as error:
            print(f"millstream: not used, as {error}", file=sys.stderr)
            return
        # This runs before JAX's own handler, which waits for the other processes.
        atexit.register(_native.leave_job)
    internals.register_platform(_native.__file__, _device_options)
    _native.watch_for_interrupts(internals.INTERRUPTIBLE_READER)
    _native.find_kernels_with(kernels.find)
    dlpack.install()
    lowering.install()
    attention.register_rules()
    linalg.register_rules()
    ragged_dot.register_rules()
    special.register_rules()


def _device_options() -> dict[str, int | list[int]]:
    """What the program has told JAX about the devices that it wants."""
    from millstream.jax_plugin.internals import xla_bridge

    settings = jax.config.values
    # With any of these, JAX starts every platform and then uses the one that is named.
    choices = ("jax_default_device", "jax_xla_backend", "jax_platform_name")
    named = next(filter(None, map(settings.get, choices)), PLATFORM)
    options: dict[str, int | list[int]] = {
        "stands_in": 1,
        "has_cuda": int(CUDA in xla_bridge._backend_factories),
        "is_quiet": int(named not in (PLATFORM, GPU)),
    }
    flags = os.environ.get("XLA_FLAGS", "")
    for count in re.findall(r"--xla_force_host_platform_device_count=(\d+)", flags):
        options["cpu_devices"] = int(count)
    if settings.get("jax_num_cpu_devices", -1) > 0:
        options["cpu_devices"] = settings["jax_num_cpu_devices"]
    if (visible := settings.get("jax_cuda_visible_devices", "all")) != "all":
        options["visible_devices"] = [int(card) for card in visible.split(",")]
    return options
