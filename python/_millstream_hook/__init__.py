"""Attaches millstream to the frameworks, and to libraries that name devices, as they are imported.

`millstream_hook.pth` imports this as Python starts, so it must stay small and import nothing more.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

# The module of millstream's, and its function, to call after each of these modules has run.
_HOOKS = {
    "tensorflow": ("tensorflow_plugin", "attach"),
    "keras.src.trainers.trainer": ("tensorflow_plugin", "adjust_keras"),
    "jax": ("jax_plugin.early", "attach"),
    "jax.experimental.serialize_executable": ("jax_plugin.early", "adjust_serialization"),
    "keras.src.backend.jax.distribution_lib": ("jax_plugin.device_names", "adjust_keras"),
    "orbax.checkpoint._src.metadata.sharding": ("jax_plugin.device_names", "adjust_orbax"),
}


class _Loader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, loader: "Any") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "Any") -> None:
        owner, hook = _HOOKS[module.__spec__.name]
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)

        from importlib import import_module

        getattr(import_module(f"millstream.{owner}"), hook)(module)


class _Finder:
    def find_spec(
        self, name: str, path: "Sequence[str] | None", target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if name not in _HOOKS:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (each.find_spec(name, path, target) for each in later if hasattr(each, "find_spec"))
        spec: Any = next(filter(None, specs), None)
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader)
        return spec


sys.meta_path.insert(0, _Finder())
