"""What `_millstream_hook` calls once TensorFlow, or the trainer of Keras, has been imported."""

import functools
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

from millstream import _native
from millstream.tensorflow_plugin import distribute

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
    session = import_module("tensorflow.python.client.pywrap_tf_session")
    session.TF_LoadPluggableDeviceLibrary(_native.__file__)
    # Listing devices opens them, so that is left until TensorFlow needs the list.
    context = import_module("tensorflow.python.eager.context").context_safe()
    if context is not None and context._physical_devices is not None:
        context.reinitialize_physical_devices()
    distribute.adjust(tensorflow, DEVICE_TYPE)

    # DLPack knows only TensorFlow's CPU and GPU, so a tensor is exported from a copy on the CPU.
    bindings: Any = import_module("tensorflow.python.pywrap_tfe")
    for name in ("TFE_ToDlpackCapsule", "TFE_DlpackDevice"):
        setattr(bindings, name, functools.partial(_from_cpu, tensorflow, getattr(bindings, name)))

    bindings.TF_GetCompilerIr = functools.partial(
        _lower_on_cpu, tensorflow, bindings.TF_GetCompilerIr
    )

    # TensorFlow's allocator for the device only makes handles, and counts nothing.
    for name, ours in (
        ("TFE_GetMemoryInfo", _memory_info),
        ("TFE_ResetMemoryStats", _native.reset_peak),
    ):
        setattr(bindings, name, functools.partial(_by_device, ours, getattr(bindings, name)))


def _lower_on_cpu(
    tensorflow: Any,
    lower: Callable[..., bytes],
    context: Any,
    function: str,
    stage: str,
    device: str | None,
    arguments: list[Any],
    captured: list[Any],
    platform: str | None,
) -> bytes:
    """`experimental_get_compiler_ir` needs a device that XLA knows, with the variables on it."""
    if f"device:{DEVICE_TYPE}:" not in (device or ""):
        return lower(context, function, stage, device, arguments, captured, platform)
    variables = []

    def moved(tensor: Any) -> Any:
        if not tensorflow.is_tensor(tensor) or tensor.dtype != tensorflow.resource:
            return tensorflow.identity(tensor) if tensorflow.is_tensor(tensor) else tensor
        dtype = (
            import_module("tensorflow.python.ops.resource_variable_ops")
            .get_eager_safe_handle_data(tensor)
            .shape_and_type[0]
            .dtype
        )
        value = tensorflow.raw_ops.ReadVariableOp(resource=tensor, dtype=dtype)
        variables.append(tensorflow.Variable(value))
        return variables[-1].handle

    with tensorflow.device("/CPU:0"):
        arguments, captured = list(map(moved, arguments)), list(map(moved, captured))
    cpu = (device or "").replace(f"device:{DEVICE_TYPE}:", "device:CPU:")
    return lower(context, function, stage, cpu, arguments, captured, platform)


def _by_device(
    ours: Callable[[], Any], theirs: Callable[..., Any], context: Any, device: str
) -> Any:
    return ours() if device.upper().endswith(f"{DEVICE_TYPE}:0") else theirs(context, device)


def _memory_info() -> dict[str, int]:
    stats = _native.stats()
    return {"current": stats["bytes_in_use"], "peak": stats["peak_bytes"]}


def _from_cpu(tensorflow: Any, export: Callable[[Any], Any], tensor: Any) -> Any:
    if f"device:{DEVICE_TYPE}:" in getattr(tensor, "device", ""):
        with tensorflow.device("/CPU:0"):
            tensor = tensorflow.identity(tensor)
    return export(tensor)


def adjust_keras(trainer: Any) -> None:
    """Keeps `jit_compile="auto"` off, as it is without millstream.

    Keras turns it on when it sees any device but a CPU. That changes random draws, hides indices
    out of range, and fails on layers that XLA cannot compile. The step is compiled either way.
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
