"""What `oarlock exec` has every Python run at its start: it switches `import onnxruntime` to the drop-in.

Nothing of Oarlock's is imported until the program asks for ONNX Runtime, so a Python that never does is left alone,
even one that is too old for the package or has no NumPy.
"""

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder

# Importing `typing` would slow down the start of every Python.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from importlib.metadata import Distribution
    from types import ModuleType

_NAME = "onnxruntime"
_FOLDER = os.path.dirname(os.path.realpath(__file__))
_PACKAGE = os.path.dirname(_FOLDER)


def _load(spec: ModuleSpec | None) -> None:
    from importlib.util import module_from_spec

    if spec is not None and spec.loader is not None:
        sys.modules[spec.name] = module = module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            sys.modules.pop(spec.name, None)
            raise


class _Switch:
    """Stands first among the finders, and installs the drop-in when anything first asks for ONNX Runtime."""

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        if name != _NAME:
            return None
        folder = os.path.join(_PACKAGE, _NAME)
        spec = ModuleSpec(name, self, origin=os.path.join(folder, "__init__.py"))  # type: ignore[arg-type]
        spec.submodule_search_locations = [folder]
        return spec

    def find_distributions(self, context: object = None) -> Iterable[Distribution]:
        if getattr(context, "name", None) != _NAME:
            return []
        from importlib.metadata import distributions

        self._install()
        return distributions(name=_NAME)

    def create_module(self, _: ModuleSpec) -> None:
        return None

    def exec_module(self, placeholder: ModuleType) -> None:
        """An import gives whatever is in `sys.modules` afterwards, which is the drop-in."""
        del sys.modules[placeholder.__name__]
        self._install()

    def _install(self) -> None:
        # This Python need not have the package on its path: it may be that of another environment.
        if "oarlock" not in sys.modules:
            _load(PathFinder.find_spec("oarlock", [os.path.dirname(_PACKAGE)]))
        import oarlock.onnxruntime

        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]
        oarlock.onnxruntime.install()


sys.meta_path.insert(0, _Switch())
# This module hides any other of its name, such as the one that Debian's Python has.
sys.path[:] = [folder for folder in sys.path if os.path.realpath(folder) != _FOLDER]
_load(PathFinder.find_spec("sitecustomize"))
