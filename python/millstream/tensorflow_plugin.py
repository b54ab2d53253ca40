"""What `_millstream_hook` calls once TensorFlow, or the trainer of Keras, has been imported."""

import functools
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

from millstream import _native

DEVICE_TYPE = "MILL"


def attach(tensorflow: Any) -> None:
    """Gives TensorFlow the device, unless it is off or does not fit this TensorFlow."""
    version = getattr(tensorflow, "__version__", None)
    if version is None or _native.is_off() or not _prepare(version):
        return
    _load_plugin(tensorflow)


def _prepare(version: str) -> bool:
    try:
        if not hasattr(_native, "prepare_tensorflow"):
            raise RuntimeError("only Linux on x86-64 is supported")
        _native.prepare_tensorflow(version)
    except RuntimeError as error:
        print(f"millstream: not used with TensorFlow {version}: {error}", file=sys.stderr)
        return False
    return True


@functools.cache
def _load_plugin(tensorflow: Any) -> None:
    """A second load, as after a reload of TensorFlow's module, would abort the process."""
    loader = import_module("tensorflow.python.framework.load_library")
    loader.load_pluggable_device_library(_native.__file__)

    # DLPack knows only TensorFlow's CPU and GPU, so a tensor is exported from a copy on the CPU.
    bindings = import_module("tensorflow.python.pywrap_tfe")
    for name in ("TFE_ToDlpackCapsule", "TFE_DlpackDevice"):
        setattr(bindings, name, functools.partial(_from_cpu, tensorflow, getattr(bindings, name)))


def _from_cpu(tensorflow: Any, export: Callable[[Any], Any], tensor: Any) -> Any:
    if f"device:{DEVICE_TYPE}:" in getattr(tensor, "device", ""):
        with tensorflow.device("/CPU:0"):
            tensor = tensorflow.identity(tensor)
    return export(tensor)


def adjust_keras(trainer: Any) -> None:
    """Keeps `jit_compile="auto"` off, as it is without millstream.

    Keras turns it on when it sees any device but a CPU. That changes random draws, hides indices that
    are out of range, and fails on layers that XLA cannot compile. The step is compiled either way.
    """
    # The class that has the method was renamed between releases of Keras.
    method = "_resolve_auto_jit_compile"
    owners = [each for each in vars(trainer).values() if isinstance(each, type)]
    owner = next((each for each in owners if method in vars(each)), None)
    if owner is None or import_module("keras.src.backend.config").backend() != "tensorflow":
        return
    resolve = getattr(owner, method)

    def resolve_unless_attached(model: Any) -> bool:
        is_attached = import_module("tensorflow").config.list_physical_devices(DEVICE_TYPE)
        return False if is_attached else resolve(model)

    setattr(owner, method, resolve_unless_attached)
