"""Finds the tools of an ONNX Runtime that is installed, which `install()` would otherwise hide.

They are written in Python and make their sessions through `import onnxruntime`, so those run on Oarlock.
"""

import functools
import importlib.util
import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

_PACKAGES = {"onnxruntime.datasets", "onnxruntime.quantization", "onnxruntime.tools", "onnxruntime.transformers"}
_NATIVE_MODULE = "onnxruntime.capi.onnxruntime_pybind11_state"


def _find_installed(name: str) -> ModuleSpec | None:
    parents = name.split(".")[:-1]
    spec = PathFinder.find_spec(name, [str(Path(folder, *parents)) for folder in sys.path])
    # An uninstalled package may leave empty folders behind, which have no origin.
    return spec if spec and spec.origin else None


def find_package(name: str) -> ModuleSpec | None:
    """Where a package of tools lies, if this names one and ONNX Runtime is installed."""
    return _find_installed(name) if name in _PACKAGES else None


@functools.cache
def _native_module() -> ModuleType | None:
    spec = _find_installed(_NATIVE_MODULE)
    if spec is None or spec.loader is None:
        return None
    # Loading an extension may enter it in `sys.modules`, where its name must go on meaning Oarlock's module.
    own = sys.modules.pop(_NATIVE_MODULE, None)
    try:
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    finally:
        sys.modules.pop(_NATIVE_MODULE, None)
        if own is not None:
            sys.modules[_NATIVE_MODULE] = own
    return module


def weight_quantizer(name: str) -> Any:
    """One of the functions with which the tools round weights to 2, 4 or 8 bits, such as `quantize_matmul_4bits`.

    They are in ONNX Runtime's native module, which is loaded only for them. It runs no model.
    """
    module = _native_module() if name.startswith("quantize_") else None
    if module is None:
        raise AttributeError(f"Oarlock's onnxruntime.capi has no {name}")
    return getattr(module, name)
