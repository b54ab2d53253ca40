"""Shows what the compiler makes of a JAX or TensorFlow function."""

import sys
from collections.abc import Callable
from typing import Any

from millstream import _native
from millstream.tensorflow_plugin.inspect import lower

# How the errors begin for programs that are valid.
UNSUPPORTED = "millstream does not support"


class Explanation:
    """Prints as a list of kernels, and shows in a notebook as a page with their code."""

    def __init__(self, text: str, html: str, preface: str = "") -> None:
        self.text = text
        self.html = html
        self._preface = preface

    def __repr__(self) -> str:
        return self.text

    def _repr_html_(self) -> str:
        from html import escape

        frame = 'sandbox="allow-scripts" style="width: 100%; height: 640px; border: 0"'
        page = f'<iframe {frame} srcdoc="{escape(self.html)}"></iframe>' if self.html else ""
        return f"<pre>{escape(self._preface)}</pre>{page}" if self._preface else page


def explain(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Explanation:
    """Compiles `function` for these arguments without running it, and describes each kernel.

    It is traced by TensorFlow if it is a `tf.function` or is given a TensorFlow tensor, and
    otherwise by JAX.
    """
    if _is_tensorflow(function, (args, kwargs)):
        return _explain_tensorflow(function, *args, **kwargs)
    try:
        return _explain_jax(function, *args, **kwargs)
    except RuntimeError as error:
        if not str(error).startswith(UNSUPPORTED):
            raise
        reason = f"It is left to stock JAX, as {error}"
        return Explanation(reason, "", reason)


def assemble(stablehlo: str) -> bytes:
    """Turns StableHLO text into the bytecode that JAX hands to a plugin."""
    from jaxlib import _jax
    from jaxlib.mlir.dialects import stablehlo as dialect

    version = dialect.get_smaller_version(
        dialect.get_current_version(), _native.stablehlo_version()
    )
    return _jax.mlir.serialize_portable_artifact(stablehlo, version, True)


def _explain_jax(function: Any, /, *args: Any, **kwargs: Any) -> Explanation:
    import jax

    from millstream.jax_plugin.devices import passes_for_cuda

    client = jax.devices()[0].client
    if passes := sys.modules.get("millstream.jax_plugin.hlo_passes"):
        passes.refuse_any(client)
    jitted = function if hasattr(function, "lower") else jax.jit(function)
    program = assemble(jitted.lower(*args, **kwargs).as_text(debug_info=True))
    return Explanation(*_native.explain(program, [], passes_for_cuda(client)))


def _is_tensorflow(function: Any, arguments: Any) -> bool:
    tf = sys.modules.get("tensorflow")
    return tf is not None and (
        hasattr(function, "get_concrete_function")
        or any(map(tf.is_tensor, tf.nest.flatten(arguments)))
    )


def _explain_tensorflow(function: Any, /, *args: Any, **kwargs: Any) -> Explanation:
    module, host_ops = lower(function, *args, **kwargs)
    lines = [f"  {op}: {reason}\n" for op, reason in host_ops]
    preface = "".join(["On TensorFlow's CPU kernels:\n", *lines]) if lines else ""
    if not module:
        preface += "The ops between them form clusters, which MILLSTREAM_DUMP shows.\n"
    text, html = _native.explain(module, host_ops, False) if module else ("", "")
    return Explanation(preface + text, html, preface)
