"""ONNX Runtime's other name for `onnxruntime_pybind11_state`, under which its tools look for its quantisers."""

from typing import Any

from oarlock.onnxruntime import _tools
from oarlock.onnxruntime.capi.onnxruntime_pybind11_state import *  # noqa: F403


def __getattr__(name: str) -> Any:
    return _tools.weight_quantizer(name)
