"""Shows what the compiler makes of a JAX or TensorFlow function."""

import sys
from collections.abc import Callable
from typing import Any

from millstream import _native


class Explanation:
    """Prints as a list of kernels, and shows in a notebook as a page with their code."""

    def __init__(self, text: str, html: str) -> None:
        self.text = text
        self.html = html

    def __repr__(self) -> str:
        return self.text

    def _repr_html_(self) -> str:
        from html import escape

        frame = 'sandbox="allow-scripts" style="width: 100%; height: 640px; border: 0"'
        return f'<iframe {frame} srcdoc="{escape(self.html)}"></iframe>'


def explain(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Explanation:
    """Compiles `function` for these arguments without running it, and describes each kernel.

    It is traced by TensorFlow if it is a `tf.function` or is given a TensorFlow tensor, and
    otherwise by JAX.
    """
    serialise = _from_tensorflow if _is_tensorflow(function, (args, kwargs)) else _from_jax
    return Explanation(*_native.explain(serialise(function, *args, **kwargs)))


def assemble(stablehlo: str) -> bytes:
    """Turns StableHLO text into the bytecode that JAX hands to a plugin."""
    from jaxlib import _jax
    from jaxlib.mlir.dialects import stablehlo as dialect

    version = dialect.get_smaller_version(
        dialect.get_current_version(), _native.stablehlo_version()
    )
    return _jax.mlir.serialize_portable_artifact(stablehlo, version, True)


def _from_jax(function: Any, /, *args: Any, **kwargs: Any) -> bytes:
    import jax

    jitted = function if hasattr(function, "lower") else jax.jit(function)
    return assemble(jitted.lower(*args, **kwargs).as_text(debug_info=True))


def _is_tensorflow(function: Any, arguments: Any) -> bool:
    tf = sys.modules.get("tensorflow")
    return tf is not None and (
        hasattr(function, "get_concrete_function")
        or any(map(tf.is_tensor, tf.nest.flatten(arguments)))
    )


def _from_tensorflow(function: Any, /, *args: Any, **kwargs: Any) -> bytes:
    import tensorflow as tf

    compiled = tf.function(getattr(function, "python_function", function), jit_compile=True)
    return compiled.experimental_get_compiler_ir(*args, **kwargs)(stage="hlo_serialized")
