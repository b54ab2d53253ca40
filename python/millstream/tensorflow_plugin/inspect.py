"""Tells which of TensorFlow's ops are left to its CPU kernels, and why."""

import sys
from collections import Counter
from typing import Any, NamedTuple

from millstream import _native


class HostOp(NamedTuple):
    function: str
    op: str
    reason: str


def host_ops() -> list[HostOp]:
    """The ops and clusters that have run on TensorFlow's CPU kernels in this process, and why.

    An eager op that TensorFlow itself places on its CPU is not listed: see its result's `device`.
    """
    notes = _native.tensorflow_notes() if hasattr(_native, "tensorflow_notes") else []
    return [HostOp(*note) for note in notes]


def lower(function: Any, /, *args: Any, **kwargs: Any) -> tuple[bytes | None, str]:
    """The function as one HLO module, if it has one, and the ops that stay on the host."""
    import numpy as np
    import tensorflow as tf

    args, kwargs = tf.nest.map_structure(
        lambda each: tf.constant(each) if isinstance(each, np.ndarray | np.generic) else each,
        (args, kwargs),
    )
    plain = getattr(function, "python_function", function)
    compiled = tf.function(plain, jit_compile=True)
    is_whole = getattr(function, "_jit_compile", False) or not _is_attached()
    traced = function if hasattr(function, "get_concrete_function") else tf.function(plain)
    summary = "" if is_whole else _summary(traced.get_concrete_function(*args, **kwargs).graph)
    try:
        module = compiled.experimental_get_compiler_ir(*args, **kwargs)
        return module(stage="hlo_serialized"), summary
    except (ValueError, tf.errors.OpError):
        if not summary:
            raise
        return None, summary + "The ops between them form clusters, which MILLSTREAM_DUMP shows.\n"


def _is_attached() -> bool:
    return bool(sys.modules["tensorflow"].config.list_physical_devices("MILL"))


def _summary(graph: Any) -> str:
    definition = graph.as_graph_def()
    called = (node for function in definition.library.function for node in function.node_def)
    counts = Counter(
        (node.op, reason)
        for node in (*definition.node, *called)
        if (reason := _native.tensorflow_obstacle(node.SerializeToString()))
    )
    lines = [f"  {count} x {op}: {reason}\n" for (op, reason), count in sorted(counts.items())]
    return "".join(["On TensorFlow's CPU kernels:\n", *lines]) if lines else ""
