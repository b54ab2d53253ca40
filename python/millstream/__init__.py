"""An accelerator runtime and fusing tensor compiler.

JAX and TensorFlow find it by themselves. Import it only to ask what it has done.
"""

import sys
from importlib.util import find_spec
from pathlib import Path

from millstream import _native
from millstream._explain import Explanation, explain
from millstream._native import __version__
from millstream.tensorflow_plugin.inspect import HostOp, host_ops

__all__ = ["Explanation", "HostOp", "__version__", "explain", "host_ops", "stats"]


def stats() -> dict[str, int]:
    """Counts of what the device has done in this process, and of the memory that it holds.

    The keys are `compiles`, `executions`, `fallbacks` (runs that were left to stock JAX, or by a
    GPU without f64 to the CPU), `tuning` (live programs whose tuning has not ended), `tuned`
    (programs that it made faster), `allocations`, `bytes_in_use`, `peak_bytes`, `bytes_pooled` and
    `bytes_limit`. Raises RuntimeError if the device is off or cannot be opened.
    """
    return _native.stats()


def _use_packaged_llvm() -> None:
    """Finds llvmlite's library without importing llvmlite, which would load it at once."""
    package = find_spec("llvmlite")
    if package and package.origin:
        names = {"darwin": "libllvmlite.dylib", "win32": "llvmlite.dll"}
        name = names.get(sys.platform, "libllvmlite.so")
        folder = Path(package.origin).parent
        _native.set_llvm_path(folder / "binding" / name)
        if sys.platform == "win32":
            import ctypes

            # The library needs these, and Windows does not look for them there.
            for dependency in folder.with_name("llvmlite.libs").glob("*.dll"):
                ctypes.CDLL(str(dependency))


_use_packaged_llvm()
