"""What JAX imports, through an entry point, when it first looks for devices."""

import sys

import jax

from millstream import _native


def initialize() -> None:
    """Makes millstream JAX's default platform, unless it is off or does not fit this JAX."""
    if _native.is_off():
        return
    # Importing these looks up every name that they need, and changes nothing yet.
    try:
        from millstream.jax_plugin import internals, linalg
    except (ImportError, AttributeError) as error:
        print(f"millstream: not used, as jax {jax.__version__} differs: {error}", file=sys.stderr)
        return
    internals.register_platform(_native.__file__)
    internals.enable_callbacks()
    linalg.register_rules()
